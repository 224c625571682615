# Installed as the package `encodings`, which every Python imports before it looks at any .pth file
# or sitecustomize. It starts the guard, and then makes way for the real package.
import sys

_self = sys.modules.pop("encodings")  # Python 2 would empty a module that nothing refers to.
_folder = _self.__path__[0].rpartition("/")[0]
_is_supported = sys.version_info >= (3, 7)
if _is_supported:
    __import__("tmax_gym_guard.memo", {}, {}, [], 0).memo.start(_folder)
_guard = _is_supported and __import__("tmax_gym_guard.startup", {}, {}, [], 0)
sys.path[:] = [entry for entry in sys.path if entry != _folder]
if _guard:
    _guard.startup.start()
__import__("encodings", {}, {}, [], 0)
