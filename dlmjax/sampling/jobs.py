"""One prompt's decoding, from its checks to its sample. It takes several rounds if it outgrows the context."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from dlmjax.core.errors import UsageError
from dlmjax.sampling.canvas import Request, block_slots, split_steps
from dlmjax.sampling.history import History
from dlmjax.sampling.options import Decoding
from dlmjax.sampling.program import ModelTraits, Program
from dlmjax.sampling.results import Sample, Trace
from dlmjax.sampling.tokens import truncate

_DEFAULT_NEW_TOKENS = 128


class Job:
    def __init__(
        self,
        index: int,
        prompt: Sequence[int],
        suffix: Sequence[int],
        model: ModelTraits,
        options: Decoding,
        program: Program,
        draft: Sequence[int] = (),
    ) -> None:
        self.index = index
        self._model = model
        self._program = program
        self._suffix = checked_ids(suffix, model.vocab_size, "suffix", index)
        self._prompt = checked_ids(prompt, model.vocab_size, "prompt", index)
        self._draft = checked_ids(draft, model.vocab_size, "text", index)
        self.has_context = bool(self._prompt or self._suffix)
        asked = len(self._draft) or options.max_new_tokens
        needs_start = not self._prompt and program.attention == "causal"
        draws_start = needs_start and bool(model.first_tokens) and not model.follows_eos
        # Published models, too, learn documents that follow an EOS.
        if not (self._prompt or self._draft or draws_start) and (needs_start or model.follows_eos):
            self._prompt = [model.eos_id]
            if asked == model.context_length - len(self._suffix):
                asked -= 1
        if self._suffix and not program.sees_later_blocks:
            raise UsageError(
                "Infilling needs attention that can see the suffix: bidirectional, or pcd without join_blocks."
            )
        self.has_context |= needs_start
        self.new_tokens = self._fit(asked)
        self._slides = program.join_blocks or len(self._prompt) + self.new_tokens > model.context_length
        limit = None if self._slides else model.context_length
        self._slots = block_slots(len(self._prompt), self.new_tokens, program, limit)
        steps = options.steps
        if steps and steps == -(-self.new_tokens // (program.block_size or self.new_tokens)):
            steps = len(self._slots)  # A prompt's tail can push the tokens into one block more.
        self._steps = split_steps(steps, self._slots)
        self.slots = sum(self._slots)
        self.has_one_step_a_block = max(self._steps) == 1

        self.tokens: list[int] = []
        self.finished = False
        self._window = list(self._prompt)
        self._rounds = self._steps_taken = self._cache_passes = 0
        self._history: list[History] = []
        if draws_start:
            self._draw_first_token(options)

    def next_request(self) -> Request:
        """Takes the blocks that fit in the context. If none does, the window's start is let go."""
        blocks = len(self._slots)
        if self._slides:
            self._window = self._window[self._tokens_to_drop() :]
            room = self._model.context_length - len(self._window)
            blocks = int(np.searchsorted(np.cumsum(self._slots), room, "right"))
        slots = sum(self._slots[:blocks])
        steps = self._steps[:blocks]
        return Request(self.index, self._window, self._suffix, slots, steps, self._rounds, self._draft[:slots])

    def so_far(self, fresh: np.ndarray) -> list[int]:
        """Returns the output, with those of a round's slots that stand before its first mask."""
        return _before([*self.tokens, *fresh.tolist()], [self._program.mask_id])[: self.new_tokens]

    def record(
        self, request: Request, fresh: np.ndarray, history: History | None, steps: int, cache_passes: int, stopped: bool
    ) -> None:
        """Takes in the free slots of a finished round."""
        if history is not None:
            steps_of = {name: getattr(history, name) for name in ("step", "replaced_step")}
            later = jax.tree.map(lambda step: step + self._steps_taken * (step >= 0), steps_of)
            self._history.append(history._replace(**later))
        self.tokens = self.so_far(fresh)
        self._window = [*self._window, *fresh.tolist()]
        del self._slots[: len(request.steps)], self._steps[: len(request.steps)], self._draft[: request.slots]
        self._rounds += 1
        self._steps_taken += steps
        self._cache_passes += cache_passes
        ended = any(end in self.tokens for end in self._program.end_ids)
        self.finished = stopped or ended or not self._slots
        if not (stopped or ended) and self._program.mask_id in fresh:
            raise RuntimeError(f"Decoding left a mask in the output of prompt {self.index + 1}.")

    def sample(self) -> Sample:
        tokens = _before(self.tokens, self._program.end_ids)
        trace = None
        if self._history:
            whole = jax.tree.map(lambda *rounds: np.concatenate(rounds)[: len(tokens)].tolist(), *self._history)
            fields = {name: field for name, field in whole._asdict().items() if field is not None}
            trace = Trace(**fields, steps=self._steps_taken, forward_passes=self._steps_taken + self._cache_passes)
        return Sample(tokens, "eos" if len(tokens) < len(self.tokens) else "length", trace=trace)

    def _draw_first_token(self, options: Decoding) -> None:
        """No position predicts a document's first token, so it is drawn as the training documents began."""
        tokens, counts = np.unique(self._model.first_tokens, return_counts=True)
        shares = counts / counts.sum()
        rng = np.random.default_rng([options.seed, self.index])
        logits = np.log(shares)
        if options.temperature and (options.top_k or options.top_p):
            tempered = jnp.asarray(logits / options.temperature)[None]
            logits = np.where(np.isfinite(truncate(tempered, self._program.draw)[0]), logits, -np.inf)
        pick = np.argmax(logits + options.temperature * rng.gumbel(size=len(shares)))
        self.tokens = [int(tokens[pick])]
        self._window = [int(tokens[pick])]
        del self._slots[0], self._steps[0]
        self.finished = not self._slots
        if options.trace:
            fields = -1, shares[pick], -shares @ np.log(shares), 0
            self._history.append(History(*(np.array([field]) for field in fields)))  # type: ignore[arg-type]

    def _tokens_to_drop(self) -> int:
        """A model of blocks keeps all that fits before the next one. With `join_blocks`, half the context is kept."""
        context = self._model.context_length
        excess = len(self._window) + self._slots[0] - context
        if excess <= 0:
            return 0
        if self._program.join_blocks:
            return max(excess, len(self._window) - context // 2)
        return -(-excess // self._stride) * self._stride

    @property
    def _stride(self) -> int:
        """Block-causal blocks count from the window's start, so that moves by whole blocks."""
        return (self._program.block_size or 1) if self._program.attention == "block_causal" else 1

    def _fit(self, asked: int | None) -> int:
        program = self._program
        given = len(self._prompt) + len(self._suffix)
        context = self._model.context_length
        keeps_some_text = (program.block_size or 0) + self._stride <= context
        can_slide = program.join_blocks or (program.has_blocks and keeps_some_text)
        what = f"Prompt {self.index + 1}{', with its suffix,' if self._suffix else ''} has {given} tokens"
        if given > context or (given == context and not can_slide):
            raise UsageError(f"{what}, which leaves no room in the model's context of {context}. Shorten it.")
        if asked is None:
            is_unbounded = program.join_blocks or given == context
            return _DEFAULT_NEW_TOKENS if is_unbounded else default_new_tokens(self._model, given)
        if given + asked > context and not can_slide:
            slide = " Or set join_blocks, which slides the context along." if program.attention == "pcd" else ""
            if program.has_blocks:
                slide = f" Or lower block_size to {context // 2}, so that the context can slide along."
            raise UsageError(
                f"{what}, and {asked} new ones would pass the model's context of {context}. "
                f"Lower max_new_tokens to {context - given}, or shorten the prompt.{slide}"
            )
        return int(asked)


def default_new_tokens(model: ModelTraits, given: int) -> int:
    """A model that learned to end by padding gets the rest of its row, as in training, unless a prompt fills that."""
    row = model.padded_length
    return min(max(row - given, -(-row // 4)) if row else _DEFAULT_NEW_TOKENS, model.context_length - given)


def checked_ids(ids: Sequence[int], vocab_size: int, kind: str, index: int) -> list[int]:
    array = np.asarray(ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise UsageError(f"Each {kind} must be a list of token ids; {kind} {index + 1} is {ids!r:.60}.")
    if array.size and not 0 <= array.min() <= array.max() < vocab_size:
        raise UsageError(f"The ids of {kind} {index + 1} must be from 0 to {vocab_size - 1}.")
    return array.tolist()


def _before(tokens: list[int], ends: Sequence[int]) -> list[int]:
    return tokens[: next((index for index, token in enumerate(tokens) if token in ends), None)]
