"""The private parts of `atexit` and `weakref.finalize`."""

#: Functions of `atexit`.
CLEAR_HOOKS, RUN_HOOKS, COUNT_HOOKS = "_clear", "_run_exitfuncs", "_ncallbacks"
#: A dict on the class `weakref.finalize`. Each value is a finalizer that has not run, and has its callback in `func`.
FINALIZER_TABLE = "_registry"
