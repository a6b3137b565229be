/* Preloaded, it stops the clocks, which the simulation then sets. Syncs become free. */
#include <errno.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int64_t virtual_wall_ns, virtual_monotonic_ns; /* The clocks are real until these are set. */

int clock_gettime(clockid_t clock, struct timespec *time) {
    int is_monotonic = clock == CLOCK_MONOTONIC || clock == CLOCK_BOOTTIME;
    int is_wall = clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE;
    int64_t ns = is_monotonic ? virtual_monotonic_ns : is_wall ? virtual_wall_ns : 0;
    if (ns == 0)
        return (int)syscall(SYS_clock_gettime, clock, time);
    *time = (struct timespec){.tv_sec = ns / 1000000000, .tv_nsec = ns % 1000000000};
    return 0;
}

int fsync(int fd) {
    return 0;
}

int fdatasync(int fd) {
    return 0;
}

/* The board reserves memory that it may never touch, in case /dev/shm runs out. */
int fallocate(int fd, int mode, off_t offset, off_t length) {
    return 0;
}

int fallocate64(int fd, int mode, off_t offset, off_t length) {
    return 0;
}

/* Closing an inotify instance takes milliseconds. The simulation wakes the capture instead. */
int inotify_init1(int flags) {
    errno = EMFILE;
    return -1;
}
