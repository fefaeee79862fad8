"""Greedy generation with a pretrained transformers model."""

import gc
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from eplb.core import InvalidArgumentError
from eplb.integrations.transformers import import_transformers, load
from eplb.serving._config import RunConfig
from eplb.serving.rank._verify import Comparison, PassLog
from eplb.worker.native import moe_layers


class _Generation:
    """One batch, left-padded, a forward pass at a time."""

    def __init__(self, model: Any, prompts: list[list[int]], stops: list[int]) -> None:
        self._model, self._cache = model, None
        longest = max(map(len, prompts))
        self._ids = torch.tensor([[0] * (longest - len(p)) + p for p in prompts], device=model.device)
        self._mask = torch.tensor([[0] * (longest - len(p)) + [1] * len(p) for p in prompts], device=model.device)
        self._stops = torch.tensor(stops, dtype=torch.int64, device=model.device)
        self.running = torch.ones(len(prompts), dtype=torch.bool, device=model.device)
        self.generated: list[list[int]] = [[] for _ in prompts]

    def forward(self) -> torch.Tensor:
        """The next token's logits; zero for the sequences that have ended."""
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -self._ids.shape[1] :]
        output = self._model(
            input_ids=self._ids,
            attention_mask=self._mask,
            position_ids=positions,
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache = output.cache
        return output.logits[:, -1].float().masked_fill(~self.running[:, None], 0)

    def append(self, tokens: torch.Tensor) -> None:
        for generated, token, running in zip(self.generated, tokens.tolist(), self.running.tolist(), strict=True):
            generated += [token] * running
        self.running &= ~torch.isin(tokens, self._stops)
        self._ids, self._mask = tokens[:, None], torch.cat([self._mask, self.running.long()[:, None]], 1)


class TextWorkload:
    def __init__(self, config: RunConfig, rank: int, device: torch.device) -> None:
        transformers = import_transformers()
        transformers.logging.disable_progress_bar()
        self._config, self._rank, self._device = config, rank, device
        dtype = config.dtype or ("float32" if device.type == "cpu" else "auto")
        model: Any = load(
            str(config.model),
            spare_slots=config.spare_slots,
            mode=config.mode,
            dispatch=config.dispatch if config.balance else "static",
            skip_padding=True,
            device=device,
            dtype=dtype if dtype == "auto" else getattr(torch, dtype),
        )
        self.model, self._dtype = model, model.dtype
        self.groups = getattr(self.model.config, "n_group", None) or 1
        stops = self.model.generation_config.eos_token_id
        self._stops = [] if stops is None else np.ravel(stops).tolist()
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(config.model)
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(f"cannot load the tokenizer of {config.model}: {error}") from error
        prompts = [self._encode(number, prompt) for number, prompt in enumerate(config.prompts, start=1)]
        self._batches = [prompts[i : i + config.batch_size] for i in range(0, len(prompts), config.batch_size)]
        self._generated: dict[int, list[list[int]]] = {}
        self._finished = 0
        self.answered: list[int] = []  # the batches that have ended, for the caller to take
        self._layers = list(moe_layers(self.model))
        self._log = PassLog(self._layers, self.model, device) if config.verify else None
        self.expected_steps = -(-len(self._batches) // config.ranks) * config.max_new_tokens
        self.expected_steps = min(self.expected_steps, config.steps or self.expected_steps)

    def _encode(self, number: int, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            ids = self._tokenizer(prompt)["input_ids"]
        elif self._tokenizer.chat_template:
            try:
                ids = self._tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
            except Exception as error:  # a template may raise anything
                raise InvalidArgumentError(f"the model's chat template refuses prompt {number}: {error}") from error
        else:
            raise InvalidArgumentError(f"prompt {number} has messages, but the model has no chat template.")
        longest = getattr(self.model.config, "max_position_embeddings", len(ids))
        if not 0 < len(ids) <= longest:
            raise InvalidArgumentError(f"prompt {number} has {len(ids)} tokens; the model takes 1 to {longest}.")
        return ids

    def probe(self) -> None:
        self.model(input_ids=torch.tensor(self._batches[0][:1], device=self._device))

    def passes(self) -> Iterator[None]:
        own = range(self._rank, len(self._batches), self._config.ranks)
        return islice(self.passes_for(own), self.expected_steps)

    def passes_for(self, batches: Iterable[int]) -> Iterator[None]:
        """Until every rank has answered its `batches`."""
        own = self._own_passes(batches)
        while True:
            busy = next(own, False)
            anyone = torch.tensor([int(busy)], device=self._device)
            dist.all_reduce(anyone)
            if not anyone.item():
                return
            if busy:
                next(own)
            else:
                # An idle rank still computes for the others; its one token is padding.
                nothing = torch.zeros(1, 1, dtype=torch.int64, device=self._device)
                self.model(input_ids=nothing, attention_mask=nothing, use_cache=False)
            yield

    def _own_passes(self, batches: Iterable[int]) -> Iterator[bool]:
        """Stops before and after each forward pass, so that the ranks can first agree that there is one."""
        for index in batches:
            decoder = _Generation(self.model, self._batches[index], self._stops)
            for left in reversed(range(self._config.max_new_tokens)):
                yield True
                logits = decoder.forward()
                decoder.append(logits.argmax(1))
                self._generated[index] = decoder.generated
                if self._log:
                    self._log.add(logits)
                ended = not (left and decoder.running.any())
                self._finished += len(decoder.generated) * ended
                self.answered += [index] * ended
                yield True
                if ended:
                    break

    def texts(self, batch: int) -> list[tuple[int, str, int]]:
        """Each prompt's number, its text so far, and the count of its tokens."""
        decode = partial(self._tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        rows = enumerate(self._generated[batch], start=batch * self._config.batch_size)
        return [(number, decode(tokens), len(tokens)) for number, tokens in rows]

    def finish(self) -> dict[str, Any]:
        texts = [text for batch in self._generated for text in self.texts(batch)]
        return {"texts": texts, "finished": self._finished, **(self._verify(self._log) if self._log else {})}

    def _verify(self, log: PassLog) -> dict[str, Any]:
        del self.model
        gc.collect()
        passes = torch.zeros(len(self._batches), dtype=torch.int64, device=self._device)
        for index, generated in self._generated.items():
            passes[index] = max(map(len, generated))
        dist.all_reduce(passes)
        if self._rank:
            log.send_all()
            return {}
        models = import_transformers().AutoModelForCausalLM
        reference = models.from_pretrained(self._config.model, dtype=self._dtype).to(self._device)
        comparison, take = Comparison(reference, self._layers), log.reader()
        for index, count in enumerate(passes.tolist()):
            decoder = _Generation(reference, self._batches[index], self._stops)
            for _ in range(count):
                served = take(index % self._config.ranks)
                comparison.check(served, decoder.forward)
                decoder.append(served["logits"].argmax(1))
        return {**comparison.result(), "tolerance": 1e-3 if self._dtype is torch.float32 else None}
