// What needs a person: the rules that are firing, and under the header whatever is amiss.

import { act, now } from "./api.js";
import { link } from "./detail.js";
import { $, button, element, reconcile } from "./dom.js";
import { age, clock, duration } from "./format.js";
import { folded } from "./lists.js";

const ALERT_SECONDS = 3600;
const FOLDED = 4;
const UNFOLDED = 500;

const closedAlerts = new Set(JSON.parse(sessionStorage.getItem("closed") ?? "[]"));
let latest;

const redraw = () => showNotices(latest);

function fill(list, items, name, keyOf, render) {
  const [wanted, toggle] = folded(items, FOLDED, name, redraw), shown = wanted.slice(0, UNFOLDED);
  const rest = wanted.length > shown.length && `and ${wanted.length - shown.length} more `;
  reconcile(list, toggle ? [...shown, toggle] : shown, (item) => (item === toggle ? "" : keyOf(item)),
    (item) => (item === toggle ? element("li", rest, toggle) : render(item)));
}

/** Whether what an alert told of is shown by a notice of its own. */
function isCovered({ topic }, { hive, failing, failing_captures, failed_actions }) {
  if (failing_captures.some(({ capture }) => topic === `capture.${capture}`)) return true;
  if (topic === "hive" && hive?.connected === false) return true;
  return failing.includes(topic) || failed_actions.some(({ action }) => [`action.${action}`, `retrying.${action}`].includes(topic));
}

function alerts(status) {
  const close = (time) => {
    sessionStorage.setItem("closed", JSON.stringify([...closedAlerts.add(time)].slice(-100)));
    redraw();
  };
  return [...new Map(status.alerts.map((alert) => [alert.topic, alert])).values()]
    .filter((alert) => now() - alert.time < ALERT_SECONDS && !closedAlerts.has(alert.time) && !isCovered(alert, status))
    .sort((a, b) => b.time - a.time)
    .map(({ topic, process, message, time }) => ({
      key: `alert ${topic}`,
      tone: "warn",
      title: status.processes.some(({ name }) => name === topic) ? link(`process:${topic}`, topic) : process,
      text: message,
      end: [element("span.dim", age(now() - time)), button("Close", () => close(time))],
    }));
}

function troubles({ hive, processes, failing, failing_captures, failed_actions }) {
  return [
    ...(hive && !hive.connected ? [{ key: "hive", title: "Cut off from the hive", text: hive.error }] : []),
    ...processes
      .filter(({ name }) => failing.includes(name))
      .map(({ name, error }) => ({ key: `down ${name}`, title: link(`process:${name}`, `${name} is down`), text: error })),
    ...failing_captures.map(({ capture, message }) => ({
      key: `capture ${capture}`,
      title: link(`process:capture.${capture}`, `${capture} is failing`),
      text: message,
    })),
    ...failed_actions.map(({ action, task, message, retrying }) => ({
      key: `action ${action}`,
      title: link(`task:${task}`, `${action} ${retrying ? "is failing" : "failed"}`),
      text: message,
    })),
  ].map((notice) => ({ tone: "bad", ...notice }));
}

function mutes({ holds }) {
  return holds.filter(({ kind }) => kind === "mute").map(({ topic, until }) => ({
    key: `mute ${topic}`,
    tone: "accent",
    title: `Mute of ${topic ?? "everything"}`,
    text: `until ${clock(until)}, in ${duration(until - now())}. It holds only actions that disturb somebody.`,
    end: button(topic ? "Unmute" : "Lift all mutes", () => act("mutes", { topic, seconds: 0 })),
  }));
}

export function showNotices(status) {
  latest = status;
  const name = ({ rule, key }) => (key ? `${rule} ${key}` : rule);
  fill($("firing"), status.firing, "firing", name, (firing) =>
    element("li.badge.bad.clip", link(`rule:${firing.rule}`, `${name(firing)} · ${age(now() - firing.since)}`)));
  const notices = [...troubles(status), ...mutes(status), ...alerts(status)];
  fill($("notices"), notices, "alerts", ({ key }) => key, ({ tone, title, text, end }) =>
    element(`li.notice.${tone}`, element("b", title), element("span.text", text), end));
}
