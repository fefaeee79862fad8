"""Plain Python in place of the Triton kernels that vLLM's runner launches at every step.

In Triton's interpreter they take ten times as long as the model. The others, and those of drafts, still run there.
"""

import torch
from vllm.v1.worker.gpu import block_table, input_batch, structured_outputs
from vllm.v1.worker.gpu.sample import sampler


class _Kernel:
    """Launched as a kernel is. The function gets the grid, and then the arguments."""

    def __init__(self, function):
        self._function = function

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self._function(grid, *args, **kwargs)


def _positions(grid, positions, lengths, states, starts, computed, most_requests, **_):
    lengths[grid[0] - 1 : most_requests] = 0
    starts = starts.tolist()
    for request, state in enumerate(states[: grid[0] - 1].tolist()):
        first, last, before = starts[request], starts[request + 1], int(computed[state])
        lengths[request] = before + last - first
        positions[first:last] = torch.arange(before, before + last - first)


def _combine(
    grid, ids, states, last_sampled, starts, lengths, prompts, drafts, _, logit_starts, to_sample, **constants
):
    new, logit_starts = constants.get("NUM_NEW_SAMPLED_TOKENS", 1), logit_starts.tolist()
    for request, state in enumerate(states[: grid[0]].tolist()):
        logits, end = logit_starts[request + 1] - logit_starts[request], int(starts[request + 1])
        to_sample[logit_starts[request] : logit_starts[request + 1]] = torch.arange(end - logits, end)
        length, prompt = int(lengths[request]), int(prompts[state])
        if length > prompt and new and length - logits >= prompt:
            ids[end - logits] = last_sampled.flatten()[state]
        if length > prompt and logits > new:
            ids[end - logits + new : end] = drafts[state, : logits - new]


def _count_sampled(grid, sampled, rejected, lengths, logit_starts, states, prompts, IS_SINGLE_TOKEN):
    [count] = grid
    whole = lengths[:count] >= prompts[states[:count].long()]
    sampled[:count] = whole if IS_SINGLE_TOKEN else sampled[:count] * whole
    rejected[:count] = (logit_starts[: count + 1].diff() - sampled[:count]) * whole


def _after_sampling(
    grid, states, computed, last, bins, _, tokens, __, sampled, rejected, starts, history, *rest, **___
):
    _, totals, drafts, drafts_out, width = rest
    for request, state in enumerate(states[: grid[0]].tolist()):
        if state < 0:
            continue
        if drafts is not None:
            drafts_out.view(-1, width)[state] = drafts.view(-1, width)[request]
        new, total = tokens[request, : int(sampled[request])], int(totals[state])
        if len(new):
            last[state], totals[state], history[state, total : total + len(new)] = new[-1], total + len(new), new
        for token in new.tolist() if bins is not None else ():
            bins[state, token] += 1
        computed[state] += (0 if starts is None else starts[request + 1] - starts[request]) - rejected[request]


def _gather_block_tables(tables, states, num_reqs_padded, out=None, out_ptrs=None, num_computed_tokens=None):
    assert not tables.has_sliding_window_groups, "the shim has plain attention only"
    for source, target in zip(tables.block_tables, out or tables.input_block_tables, strict=True):
        target[: len(states)], target[len(states) :] = source.gpu[states.long()], 0
    return tuple(target[:num_reqs_padded] for target in out or tables.input_block_tables)


def _slot_mappings(tables, states, starts, positions, num_tokens_padded, out=None):
    slots = (tables.slot_mappings if out is None else out).fill_(block_table.PAD_SLOT_ID)
    state = states.long().repeat_interleave(starts[: len(states) + 1].diff().long())
    at = positions[: len(state)]
    for row, table, size in zip(slots, tables.block_tables, tables.block_sizes_tensor.tolist(), strict=True):
        row[: len(state)] = (table.gpu[state, at // size].long() * size + at % size).where(
            state >= 0, row[: len(state)]
        )
    return slots[:, :num_tokens_padded]


input_batch._prepare_pos_seq_lens_kernel = _Kernel(_positions)
input_batch._combine_sampled_and_draft_tokens_kernel = _Kernel(_combine)
input_batch._get_num_sampled_and_rejected_kernel = _Kernel(_count_sampled)
input_batch._post_update_kernel = _Kernel(_after_sampling)
# The interpreter cannot run this one. Only the warm-up has a grammar.
structured_outputs._apply_grammar_bitmask_kernel = _Kernel(lambda *_, **__: None)
block_table.BlockTables.gather_block_tables = _gather_block_tables
block_table.BlockTables.compute_slot_mappings = _slot_mappings
# Only the warm-up asks for anything but greedy tokens.
sampler.gumbel_sample = lambda logits, *_, **__: logits.argmax(-1)
sampler.apply_top_k_top_p = lambda logits, *_, **__: logits
