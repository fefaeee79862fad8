"""Empty stand-ins for what vllm-ascend imports but a tiny text model never calls. Calling one raises."""

import importlib.machinery
import sys
import types

NAMES = ("torchvision", "torchaudio", "acl", "torch_npu", "npugraph_ex", "torchair", "fla_npu")


class _Absent(type):
    def __getattr__(cls, name):
        return stand_in(cls.__name__, name)

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"the shim has no {cls.__name__}")


def stand_in(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Absent(f"{owner}.{name}", (), {})


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in NAMES:
            asker = sys._getframe(1)
            while asker.f_globals["__name__"].startswith(("importlib._b", "_frozen")):
                asker = asker.f_back
            if asker.f_globals["__name__"] != "importlib.util":  # whoever only asks must find them missing
                return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return types.ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = lambda name: stand_in(module.__name__, name)
        module._register_atb_extensions = lambda: None


sys.meta_path.append(_Finder())
