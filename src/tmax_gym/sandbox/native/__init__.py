"""Sandboxes on crun, with no daemon.

`backend` runs in the caller. It starts one helper process, the `keeper`, in which the rest of this
package runs: mounting, starting crun, measuring and cleaning up all need the keeper's namespaces.
"""
