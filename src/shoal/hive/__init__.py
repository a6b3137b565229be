"""Nodes that work together through one Redis board.

At each beat a node reports its resources, reads the queen's digest of the directory and then only
the reports that have changed, and calls an election if there is no queen. Liveness goes by the
server's clock. A node that follows keys reads a feed that has no tasks or beats in it.
"""
