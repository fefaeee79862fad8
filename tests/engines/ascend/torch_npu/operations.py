"""Plain torch for the operations of torch_npu that an MoE model with plain attention calls."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from torch_npu.hccl import group_named
from torch_npu.tensors import kernel


@kernel
def npu_rms_norm(x, gamma, epsilon=1e-6):
    inverse = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * inverse).to(x.dtype) * gamma, inverse


@kernel
def npu_add_rms_norm(x, residual, gamma, epsilon=1e-6):
    return *npu_rms_norm.__wrapped__(x + residual, gamma, epsilon), x + residual


@kernel
def npu_swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return F.silu(gate) * up


@kernel
def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode="Norm"):
    real = slot_mapping >= 0
    block, row = slot_mapping[real] // key_cache.shape[1], slot_mapping[real] % key_cache.shape[1]
    key_cache[block, row], value_cache[block, row] = key[real], value[real]


def _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_indices)


@kernel
def npu_fused_infer_attention_score(
    query, key, value, *, block_table, actual_seq_lengths, actual_seq_lengths_kv, scale, input_layout, **_
):
    """Causal. The queries' lengths are running sums, and so are the keys' unless they come from the cache."""
    assert input_layout == "TND"
    out, ends = torch.zeros_like(query), list(actual_seq_lengths)
    for request, (first, last, length) in enumerate(zip([0, *ends], ends, actual_seq_lengths_kv, strict=False)):
        if block_table is None:
            k, v = key[first:last], value[first:last]
        else:
            blocks = block_table[request, : -(-length // key.shape[1])].long()
            k, v = (cache[blocks].flatten(0, 1)[:length].view(length, -1, query.shape[-1]) for cache in (key, value))
        if 0 < last - first <= len(k):
            seen = torch.ones(last - first, len(k), dtype=torch.bool).tril(len(k) - last + first)
            heads = (part.transpose(0, 1) for part in (query[first:last], k, v))
            out[first:last] = F.scaled_dot_product_attention(*heads, seen, scale=scale, enable_gqa=True).transpose(0, 1)
    return out, None


@kernel
def npu_moe_gating_top_k(x, k, *, bias=None, group_count, renorm, norm_type, routed_scaling_factor, **more):
    plain = bias is None and more.get("bias_opt") is None and group_count == 1 and norm_type == 0
    assert plain, "the shim has the softmax router only"
    weights, ids = x.float().softmax(-1).topk(k)
    weights = weights / weights.sum(-1, keepdim=True) if renorm else weights
    return (weights * routed_scaling_factor).to(x.dtype), ids.int(), None


@kernel
def npu_dynamic_quant(x, dst_type=torch.int8):
    """Scales, but does not round, so that the tokens can be compared with those of the dequantised weights."""
    scale = x.abs().amax(-1).clamp(min=1e-12) / 127
    return x / scale[..., None], scale


@kernel
def npu_moe_token_permute(tokens, indices, num_out_tokens=None):
    """Rows in the order of their experts, and where each token's choice went."""
    order = indices.flatten().argsort(stable=True)
    return tokens[order // (indices.shape[1] if indices.dim() > 1 else 1)], order.argsort().int()


@kernel
def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None, restore_shape=None):
    rows = permuted_tokens[sorted_indices.long()]
    return rows if probs is None else (rows.view(*probs.shape, rows.shape[-1]) * probs[..., None]).sum(1)


@kernel
def npu_moe_init_routing_v2(x, expert_idx, *, active_expert_range, scale=None, quant_mode=-1, **_):
    """This rank's rows come first. The place of another rank's is -1."""
    first, last = active_expert_range
    mine = ((expert_idx >= first) & (expert_idx < last)).flatten()
    local = torch.where(mine, expert_idx.flatten() - first, last - first)
    order = local.argsort(stable=True)
    if quant_mode == 1:
        x, scale = npu_dynamic_quant.__wrapped__(x)
    token, counts = order // expert_idx.shape[1], local.bincount(minlength=last - first + 1)[:-1]
    return x[token], order.argsort().where(mine, -1).int(), counts, None if scale is None else scale[token]


@kernel
def npu_grouped_matmul(x, weight, *, group_list, group_list_type, bias=None, scale=None, per_token_scale=None, **more):
    """Each of `weight`, `bias` and `scale` is a list: of one stacked tensor, or of a tensor for each slot."""
    [rows], ends = x, (group_list if group_list_type == 0 else group_list.cumsum(0)).tolist()
    weight, bias, scale = (part[0] if part and len(part) < len(ends) else part for part in (weight, bias, scale))
    packed = weight[0].dtype == torch.int32
    out = torch.zeros(len(rows), weight[0].shape[-1] * (8 if packed else 1))
    for slot, (first, last) in enumerate(zip([0, *ends], ends, strict=False)):
        if first == last:
            continue
        if packed:  # W4A8: the kernel takes 8 off each activation, and the bias gives it back
            product = (rows[first:last].float() - 8) @ _int4(weight[slot]) * _floats(scale[slot])
        else:
            product = rows[first:last].float() @ weight[slot].float() * (1 if scale is None else scale[slot])
        out[first:last] = product if bias is None else product + bias[slot]
    return [out.to(rows.dtype) if per_token_scale is None else out * per_token_scale[0][:, None]]


def _gate_and_up(x, weight, weight_scale, x_scale, group_list, group_list_type=0, weight_assist_matrix=None, **_):
    scales = {"bias": weight_assist_matrix, "scale": weight_scale, "per_token_scale": [x_scale]}
    [both] = npu_grouped_matmul([x], weight, group_list=group_list, group_list_type=group_list_type, **scales)
    return npu_dynamic_quant(npu_swiglu(both))


def _int4(packed):
    pairs = packed.view(torch.int8)
    return torch.stack([pairs << 4 >> 4, pairs >> 4], -1).flatten(-2).float()


def _floats(bits):
    return bits.flatten().int().view(torch.float32)


def _exchange(rows, sent, received, group):
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived


@kernel
def npu_moe_distribute_dispatch_v2(x, expert_ids, *, group_ep, moe_expert_num, expert_token_nums_type, **more):
    """Send each real token to the ranks of its slots. What `combine` needs comes back as the assist information."""
    group, ranks, active = group_named(group_ep), more["ep_world_size"], more.get("x_active_mask")
    slots = moe_expert_num // ranks
    ids = (expert_ids if active is None else expert_ids.where(active[:, None], -1)).flatten().long()
    order = ids.argsort(stable=True)[int((ids < 0).sum()) :]
    sent = (ids[order] // slots).bincount(minlength=ranks)
    received = _exchange(sent, [1] * ranks, [1] * ranks, group)
    counts = sent.tolist(), received.tolist()
    local = _exchange(ids[order] % slots, *counts, group)
    by_slot, tokens = local.argsort(stable=True), local.bincount(minlength=slots)
    rows, scale = _exchange(x[order // expert_ids.shape[1]], *counts, group)[by_slot], None
    if more["quant_mode"]:
        rows, scale = npu_dynamic_quant.__wrapped__(rows)
    tokens = tokens if expert_token_nums_type else tokens.cumsum(0)
    return rows, scale, torch.cat([order, by_slot]), tokens, torch.stack([sent, received]), None, None


@kernel
def npu_moe_distribute_combine_v2(expand_x, expert_scales, assist_info_for_combine, ep_send_counts, group_ep, **_):
    sent, received = ep_send_counts.tolist()
    order, by_slot = assist_info_for_combine.split([sum(sent), sum(received)])
    rows = expand_x.new_zeros(expert_scales.numel(), expand_x.shape[1])
    rows[order] = _exchange(expand_x[by_slot.argsort()], received, sent, group_named(group_ep))
    return (rows.view(*expert_scales.shape, -1) * expert_scales[..., None]).sum(1).to(expand_x.dtype)


@kernel
def _npu_matmul_add_fp32(x, weight, total):
    total += x.float().T @ weight.float()


# vllm-ascend's own compiled operations.
CUSTOM = {
    "npu_add_rms_norm_bias": lambda x, residual, gamma, _, epsilon: npu_add_rms_norm(x, residual, gamma, epsilon),
    "npu_moe_init_routing_custom": npu_moe_init_routing_v2,
    "moe_gating_top_k": npu_moe_gating_top_k,
    "grouped_matmul_swiglu_quant_weight_nz_tensor_list": lambda **arguments: (*_gate_and_up(**arguments), None),
    "grouped_matmul_swiglu_quant_v2": _gate_and_up,
}
__all__ = [name for name in dir() if "npu_" in name]
