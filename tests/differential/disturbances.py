"""Things that scripts do between imports. The fake `timm.models` would miss each one if it were loaded too early."""

import textwrap

_HOOK = """
    import importlib.machinery
    class Loader(importlib.machinery.SourceFileLoader):
        def exec_module(self, module):
            module.HOOKED = module.NAME = "hooked"
            super().exec_module(module)
            module.NAME = "hooked"
    class Finder:
        def find_spec(self, name, path=None, target=None, Loader=Loader):
            if name == {!r} and (spec := importlib.machinery.PathFinder.find_spec(name, path)):
                spec.loader = Loader(name, spec.origin)
                return spec
    sys.meta_path.insert(0, Finder())
"""
_FILE = """
    os.makedirs(folder := os.path.join(HERE, "lib", os.environ["RANK"], {0!r}), exist_ok=True)
    if not os.path.exists(path := os.path.join(folder, {0!r} + ".py")):
        with open(path, "w") as file:
            file.write("NAME = 'the script has its own'")
    sys.path.insert(0, folder)
"""

#: These the template can repeat, or they make no difference, so the library is preloaded all the same.
HARMLESS = {
    "nothing": "pass",
    "a variable": "os.environ['TIMM_FUSED'] = 'yes'",
    "a variable, indirectly": "vars(os)['environ'].update({'TIMM' + '_FUSED': 'computed'})",
    "a variable that is found by its prefix": "os.environ['TIMMX_A'] = '1'",
    "a variable that the library would set": "os.environ['TIMM_CACHE'] = 'mine'",
    "the temporary folder": "os.environ['TMPDIR'] = '/dev/shm'",
    "a variable that nobody reads": "os.environ['RUN'] = os.urandom(4).hex()",
    "a folder on the path": "sys.path.insert(0, os.path.join(HERE, 'out'))",
    "logging": "import logging; logging.basicConfig(level='INFO', stream=sys.stdout)",
    "a filter for other warnings": "import warnings; warnings.simplefilter('error', BytesWarning)",
    "a class's own state": "import einops; einops.Bar()",
    "a seed": "import random; random.seed(0)",
    "an exit hook": "import atexit; atexit.register(print, 'SEEN the script is done')",
    "a part of it first": "import einops, colorsys, tempfile",
    "a temporary file": "import tempfile; tempfile.TemporaryFile().close()",
    "a hook that finds nothing": "sys.meta_path.insert(0, type('Finder', (), {'find_spec': lambda *_: None})())",
}
HARMFUL = {
    "a variable for each rank": "os.environ['TIMM_FUSED'] = os.environ['RANK']",
    "a function": "import timm; timm.scale = lambda: 'patched'",
    "a function that the library wraps": "import timm; timm.seed = lambda: 'patched'",
    "a constant": "import timm; timm.SIZE = 2",
    "a method": "import timm; timm.Block.forward = lambda self: 'patched'",
    "a table": "import timm; timm.REGISTRY['relu'] = 'mine'",
    "a list": "import timm; timm.ORDER.append('mine')",
    "an object": "import timm; timm.settings.precision = 16",
    "a global, through its setter": "import timm; timm.set_mode('compiled')",
    "a name that was missing": "import timm; timm.float = 'float'",
    "a standard function": "import time; time.strftime = lambda _: 'patched'",
    "a built-in": "import builtins; builtins.round = lambda *_: 'patched'",
    "a patch by another library": "import wandb",
    "a stub": "sys.modules['einops'] = type('Stub', (), {'NAME': 'stub'})",
    "a stub for what is missing": "sys.modules['timm_plugin'] = type('Stub', (), {'NAME': 'stub'})",
    "a copy of a library": _FILE.format("einops"),
    "a copy of a standard module": _FILE.format("colorsys"),
    "a plug-in": _FILE.format("timm_plugin"),
    "a module that is only looked for": _FILE.format("timm_extra"),
    "a module that is looked up": "import wave",
    "a hook for the module": _HOOK.format("timm.models"),
    "a hook for what it imports": _HOOK.format("einops"),
    "the folder": "os.chdir(os.path.join(HERE, 'out'))",
    "the arguments": "sys.argv.append('--fused')",
    "a signal handler": "import signal; signal.signal(signal.SIGUSR1, print)",
    "a limit": "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))",
    "the start method": "import multiprocessing; multiprocessing.set_start_method('spawn')",
    "a level's name": "import logging; logging.addLevelName(15, 'VERBOSE')",
    "os.environ itself": "os.environ = dict(os.environ, TIMM_FUSED='copied')",
    "the recursion limit": "sys.setrecursionlimit(1234)",
    "the affinity": "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
    "a context variable": "import contextvars; contextvars.ContextVar('precision').set(8)",
    "stdout": "sys.stdout = open(os.path.join(HERE, 'out', 'stdout' + os.environ['RANK']), 'a')",
    "the library's logger": "import logging; logging.getLogger('timm.models').setLevel('ERROR')",
    "debug logging": "import logging; logging.basicConfig(level='DEBUG', stream=sys.stdout, format='SEEN %(message)s')",
    "a logger class": "import logging; logging.setLoggerClass(type('Mine', (logging.Logger,), {}))",
    "a filter for its warning": """
        import warnings
        warnings.simplefilter("always", PendingDeprecationWarning)
        warnings.showwarning = lambda message, *_: print("SEEN", message)
    """,
}
ALL = {name: textwrap.dedent(code).strip() for name, code in (HARMLESS | HARMFUL).items()}

BEGINNING = "import os, sys\n"
HERE = "HERE = os.path.dirname(os.path.abspath(__file__))\n"
#: What a script can see of a library that it has not imported yet.
LOOK_AHEAD = """
timm_ = sys.modules.get("timm")
print("SEEN", [name in sys.modules for name in ("timm", "timm.models", "einops", "colorsys")])
print("SEEN", os.environ.get("TIMM_CACHE"), timm_ and (timm_.seed(), timm_.has_models, hasattr(timm_, "models")))
print("SEEN", timm_ and (hasattr(timm_.Block, "describe"), "timm.models" in timm_.logger.manager.loggerDict))
"""
ENDING = """
import timm.models, logging, warnings
logger = logging.getLogger("timm.models")
print("SEEN", os.environ["RANK"], timm.LEVEL, timm.models.SAW, file=sys.__stdout__)
print("SEEN", timm.seed(), timm.has_models, timm.Block().describe(), os.environ["TIMM_CACHE"])
print("SEEN", type(logger).__name__, logger is timm.models.logger, logger.level, logger.parent.name, logger.disabled)
print("SEEN", [each[:3] for each in warnings.filters], len(sys.meta_path))
logger.warning("SEEN the library's handler")
"""
