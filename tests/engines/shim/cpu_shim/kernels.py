"""Plain torch in place of compiled kernels. vLLM's are named and called as in `torch.ops._C`."""

import torch
import torch.nn.functional as F

from cpu_shim.probe import probe


def experts(x, w13, w2, weights, local_ids):
    """SiLU-gated experts; an id of -1 belongs to another rank."""
    probe.computed(local_ids)
    out = torch.zeros(x.shape, dtype=torch.float32)
    for slot in local_ids.unique().tolist():
        if slot >= 0:
            token, choice = torch.where(local_ids == slot)
            gate, up = F.linear(x[token], w13[slot]).chunk(2, -1)
            out.index_add_(0, token, F.linear(F.silu(gate) * up, w2[slot]).float() * weights[token, choice, None])
    return out.to(x.dtype)


def init_cpu_memory_env(nodes):
    pass


def get_scheduler_metadata(*_):
    return torch.empty(0)


def prepack_moe_weight(weight, output, isa):
    output.copy_(weight)


def greedy_argmax(logits):
    return logits.argmax(-1)


def fused_gumbel_argmax(logits, seeds):
    noise = [
        torch.empty(logits.shape[1]).exponential_(generator=torch.Generator().manual_seed(s)) for s in seeds.tolist()
    ]
    return (logits - torch.stack(noise).log()).argmax(-1)


def compute_slot_mapping_kernel_impl(starts, positions, block_table, slots, block):
    request = torch.repeat_interleave(starts.diff().long())
    at = positions[: len(request)]
    slots[: len(request)] = block_table[request, at // block].long() * block + at % block


def rotary_embedding(positions, query, key, head_size, cache, neox, *_):
    cos, sin = cache[positions.flatten()].unsqueeze(1).chunk(2, -1)
    half = cos.shape[-1]
    for tensor in (query, key):
        if tensor is not None:
            heads = (
                tensor if tensor.shape[-1] == head_size and tensor.dim() == 3 else tensor.unflatten(-1, (-1, head_size))
            )
            a, b = (
                (heads[..., :half], heads[..., half : 2 * half])
                if neox
                else (heads[..., : 2 * half : 2], heads[..., 1 : 2 * half : 2])
            )
            turned = a * cos - b * sin, b * cos + a * sin
            a.copy_(turned[0]), b.copy_(turned[1])


def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_):
    real = torch.nonzero(slots >= 0).flatten()
    block, row = slots[real] // keys.shape[2], slots[real] % keys.shape[2]
    keys[block, :, row], values[block, :, row] = key[real], value[real]


def cpu_attention_with_kv_cache(
    query, keys, values, out, starts, lengths, scale, causal, alibi, window, table, cap, _, sinks, *rest
):
    assert causal and alibi is None and sinks is None and not cap and window == -1, "the shim has plain attention only"
    starts = starts.tolist()
    for request, length in enumerate(lengths.tolist()):
        first, last = starts[request : request + 2]
        if last > first and length:
            blocks = table[request, : -(-length // keys.shape[2])].long()
            k, v = (cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for cache in (keys, values))
            seen = (
                None
                if last - first == 1
                else torch.ones(last - first, length, dtype=torch.bool).tril(length - last + first)
            )
            q = query[first:last].transpose(0, 1)[None]
            out[first:last] = F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)[0].transpose(
                0, 1
            )


def mla_decode_kvcache(out, query, cache, scale, table, lengths):
    for request, length in enumerate(lengths.tolist()):
        latent = cache[table[request, : -(-length // cache.shape[1])].long()].flatten(0, 1)[:length]
        out[request] = (query[request] @ latent.T * scale).softmax(-1) @ latent[:, : out.shape[-1]]


def rejection_greedy_sample_kernel_impl(out, draft_ends, drafts, targets, bonus, is_greedy, _):
    """Keep the target model's tokens up to the first that the draft got wrong, or all and one more."""
    ends = draft_ends.tolist()
    for request, (first, last) in enumerate(zip([0, *ends], ends, strict=False)):
        right = int((drafts[first:last] == targets[first:last]).cumprod(0).sum())
        tokens = torch.cat([targets[first:last], bonus[request].view(1)])[: right + 1]
        out[request, : len(tokens)] = tokens


def eagle_prepare_next_token_padded_kernel_impl(sampled, discarded, backup, following, kept, words, _, requests):
    valid = (sampled[:requests] >= 0) & (sampled[:requests] < words) & ~discarded[:requests, None]
    kept[:requests] = valid.sum(1)
    last = sampled[torch.arange(requests), kept[:requests] - 1]
    following[:requests] = torch.where(kept[:requests] > 0, last, backup[:requests])


def eagle_prepare_inputs_padded_kernel_impl(draft_ends, kept, starts, to_sample, rejected, requests):
    drafts = draft_ends[:requests].diff(prepend=draft_ends.new_zeros(1))
    rejected[:requests] = (drafts + 1 - kept[:requests]) * (drafts > 0)
    to_sample[:requests] = starts[1 : requests + 1] - 1 - rejected[:requests]


VLLM_OPS = (
    rejection_greedy_sample_kernel_impl,
    eagle_prepare_next_token_padded_kernel_impl,
    eagle_prepare_inputs_padded_kernel_impl,
    init_cpu_memory_env,
    get_scheduler_metadata,
    prepack_moe_weight,
    greedy_argmax,
    fused_gumbel_argmax,
    compute_slot_mapping_kernel_impl,
    rotary_embedding,
    cpu_attn_reshape_and_cache,
    cpu_attention_with_kv_cache,
    mla_decode_kvcache,
)
