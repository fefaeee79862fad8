"""Tensors on the device "npu" whose memory is the host's, so that parameters, views and addresses are torch's own.

An operation runs as the CPU's on the same memory. One that works in place is only queued on its stream, and a copy
that would corrupt a FRACTAL_NZ tensor is refused.
"""

import functools

import torch
from torch.utils import _device, backend_registration

from torch_npu.npu import current_stream

ND = 2
_CPU, _ON_CPU = torch.device("cpu"), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_aten, _empty, _libraries = torch.ops.aten, torch.empty, []
_point_at = functools.partial(_aten.set_.source_Storage_storage_offset.redispatch, _ON_CPU)


def _each(convert, value):
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_each(convert, part) for part in value)
    if isinstance(value, dict):
        return {name: _each(convert, part) for name, part in value.items()}
    return _CPU if isinstance(value, torch.device) else value


def on_host(tensor):
    if tensor.device.type != "npu":
        return tensor
    alias, memory = _empty(0, dtype=tensor.dtype, device=_CPU), getattr(tensor.untyped_storage(), "host", None)
    return alias if memory is None else alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_device(tensor, into=None):
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device("npu:0"), memory.nbytes())
    storage.host = memory
    into = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if into is None else into
    return _point_at(into, storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def with_host_tensors(function):
    """Call `function` with the memory of its tensors, once the stream has caught up."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        current_stream().run()
        return function(*_each(on_host, args), **_each(on_host, kwargs))

    return call


def kernel(function):
    """`function`, which is plain torch, as an operation of the device."""
    compute = with_host_tensors(function)
    return functools.wraps(function)(lambda *args, **kwargs: _each(on_device, compute(*args, **kwargs)))


def get_npu_format(tensor):
    return getattr(tensor.untyped_storage(), "form", ND)


def npu_format_cast(tensor, form, **_):
    if get_npu_format(tensor) == form:
        return tensor
    cast = kernel(torch.clone)(tensor.detach(), memory_format=torch.contiguous_format)
    cast.untyped_storage().form = int(form)
    return cast


def empty_with_format(size, dtype, device, acl_format, layout=None):
    return npu_format_cast(torch.empty(size, dtype=dtype, device=device), acl_format)


def _empty_like(tensor, dtype=None, layout=None, device=None, pin_memory=None, memory_format=None):
    made = torch.empty_like(on_host(tensor), dtype=dtype, memory_format=memory_format)
    if device is not None and device.type != "npu":
        return _pin(made) if pin_memory else made.to(device)
    made = on_device(made)
    made.untyped_storage().form = get_npu_format(tensor) if dtype in (None, tensor.dtype) else ND
    return made


def _clone(tensor, memory_format=None):
    clone = kernel(torch.clone)(tensor, memory_format=memory_format)
    clone.untyped_storage().form = get_npu_format(tensor)
    return clone


def _now_or_pinned(tensor):
    """A device reads pinned memory when its turn comes, and other host memory at once."""
    waits = tensor.device.type == "npu" or tensor.is_pinned()
    return on_host(tensor) if waits else tensor.clone()


def _copy(target, source, non_blocking=False):
    forms = {get_npu_format(target), get_npu_format(source)}
    whole = all(tensor.nbytes == tensor.untyped_storage().nbytes() for tensor in (target, source))
    onto_itself = target.data_ptr() == source.data_ptr()  # as in vLLM's warm-up
    if forms != {ND} and not (len(forms) == 1 and (whole or onto_itself)):
        raise RuntimeError("this copy would corrupt a FRACTAL_NZ tensor, or read it in the wrong order")
    current_stream().queue(functools.partial(on_host(target).detach().copy_, _now_or_pinned(source)))
    crosses = target.device.type != source.device.type
    if crosses and not (non_blocking and (source.is_cpu or target.is_pinned())):
        current_stream().run()
    return target


def _to_copy(tensor, dtype=None, layout=None, device=None, pin_memory=None, non_blocking=False, memory_format=None):
    target = torch.empty_like(tensor, dtype=dtype, device=device, memory_format=memory_format)
    return target if target.is_meta else _copy(_pin(target) if non_blocking else target, tensor, non_blocking)


def _any_operation(operation, *args, **kwargs):
    name, schema = operation.overloadpacket.__name__, operation._schema
    if operation.is_view or name == "set_":
        return operation.redispatch(_ON_CPU, *args, **kwargs)
    if name.endswith("_") and name != "resize_":
        current_stream().queue(functools.partial(operation, *_each(_now_or_pinned, args), **_each(on_host, kwargs)))
        return args[0] if schema.returns else None
    if not name.startswith("empty"):
        current_stream().run()
    given = []

    def note(tensor):
        given.append((on_host(tensor), tensor))
        return given[-1][0]

    def returned(result):
        for alias, tensor in given if schema.is_mutable else ():
            if alias is result:
                return tensor if alias.shape == tensor.shape else on_device(alias, into=tensor)
        return on_device(result)

    return _each(returned, operation(*_each(note, args), **_each(note, kwargs)))


def _pin(tensor, *_):
    tensor.untyped_storage().pinned = True
    return tensor


def _pinning(make):
    @functools.wraps(make)
    def made(*args, pin_memory=False, **kwargs):
        return _pin(make(*args, **kwargs)) if pin_memory else make(*args, **kwargs)

    return made


def install(module):
    backend_registration._setup_privateuseone_for_python_backend("npu", module)
    _libraries.extend([torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")])
    _libraries[0].fallback(_any_operation, "PrivateUse1")
    for name, function in {"copy_": _copy, "_to_copy": _to_copy, "clone": _clone, "empty_like": _empty_like}.items():
        _libraries[1].impl(name, function, "PrivateUse1")
    _libraries[1].impl("histc", kernel(lambda ids, *rest: torch.histc(ids.float(), *rest).to(ids.dtype)), "PrivateUse1")
    _libraries[1].impl("record_stream", lambda *_: None, "PrivateUse1")
    # A back end in Python has no allocator, for the device or for pinned memory.
    _device._device_constructors()  # which remembers the real ones
    for name in ("empty", "zeros", "ones", "full", "tensor", "arange", "zeros_like", "empty_strided"):
        setattr(torch, name, _pinning(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor, *_: tensor if tensor.is_pinned() else _pin(tensor.clone())
    torch.Tensor.is_pinned = lambda tensor, *_: hasattr(tensor.untyped_storage(), "pinned")
    resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda memory, size: memory if hasattr(memory, "host") else resize(memory, size)
    torch.Stream, torch.Event = module.Stream, module.Event
    same = ("current_stream", "set_stream", "synchronize", "empty_cache", "device_count", "memory_stats")
    for name in (*same, "memory_allocated", "max_memory_allocated", "memory_reserved", "reset_peak_memory_stats"):
        setattr(torch.accelerator, name, getattr(module, name))
    torch.accelerator.current_device_index = module.current_device
    torch.accelerator.set_device_index = torch.accelerator.empty_host_cache = module.empty_cache
    torch.accelerator.get_memory_info = module.mem_get_info
