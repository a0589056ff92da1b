"""Runs a BERT on texts of mixed length by the fastest route that PyTorch has, as the peer of a packed engine.

No padding is computed: the texts' tokens form one `[tokens, width]` matrix, and variable-length FlashAttention keeps
them apart. It runs in fp16 with merged projections, compiled, under a CUDA graph for each exact number of tokens.
"""

from dataclasses import dataclass

import numpy as np
import torch
from routes import SEQUENCE, Feed
from torch import Tensor
from torch.nn import functional

Pair = tuple[Tensor, Tensor]


def flash_attention(queries: Tensor, keys: Tensor, values: Tensor, bounds: Tensor) -> Tensor:
    """Attend within each text. The tensors are `[tokens, heads, width]`, and `bounds` has the cumulative lengths."""
    forward = torch.ops.aten._flash_attention_forward
    return forward(queries, keys, values, bounds, bounds, SEQUENCE, SEQUENCE, 0.0, False, False)[0]


def without_padding(feed: Feed) -> Pair:
    """Return each token's id, type, position and text as `[4, tokens]`, and the cumulative lengths."""
    texts, positions = feed["attention_mask"].nonzero()
    tokens = np.stack([feed["input_ids"][texts, positions], feed["token_type_ids"][texts, positions], positions, texts])
    bounds = np.concatenate([[0], feed["attention_mask"].sum(1).cumsum()]).astype(np.int32)
    return torch.from_numpy(tokens), torch.from_numpy(bounds)


def _embed(tokens: Tensor, tables: tuple[Tensor, ...], norm: Pair, epsilon: float) -> Tensor:
    x = tables[0][tokens[0]] + tables[1][tokens[1]] + tables[2][tokens[2]]
    return functional.layer_norm(x, norm[0].shape, *norm, epsilon)


def _after_attention(x: Tensor, attended: Tensor, weights: tuple[Pair, ...], epsilon: float) -> Tensor:
    output, first_norm, up, down, second_norm = weights
    x = functional.layer_norm(x + functional.linear(attended, *output), first_norm[0].shape, *first_norm, epsilon)
    x = x + functional.linear(functional.gelu(functional.linear(x, *up)), *down)
    return functional.layer_norm(x, second_norm[0].shape, *second_norm, epsilon)


def _classify(x: Tensor, bounds: Tensor, pooler: Pair, classifier: Pair) -> Tensor:
    return functional.linear(functional.linear(x[bounds[:-1].long()], *pooler).tanh(), *classifier).float()


def _mean_pool(x: Tensor, tokens: Tensor, bounds: Tensor) -> Tensor:
    lengths = bounds[1:] - bounds[:-1]
    sums = torch.zeros(lengths.shape[0], x.shape[1], dtype=torch.float32, device=x.device)
    return sums.index_add(0, tokens[3], x.float()) / lengths[:, None]


def _pair(layer: torch.nn.Module) -> Pair:
    return layer.weight.detach(), layer.bias.detach()


class UnpaddedBert:
    """The arithmetic of a transformers BERT: a classifier's logits, or else the mean of the tokens' vectors.

    All layers share one compiled function, which compiles in seconds. Nothing could be fused across its ends, which
    are a product and attention. The first number of tokens gets static kernels, and later ones share dynamic kernels.
    """

    def __init__(self, module: torch.nn.Module, attention=flash_attention, compile_step=torch.compile) -> None:
        bert = module.base_model
        self._attention = attention
        self._heads = module.config.num_attention_heads
        self._epsilon = module.config.layer_norm_eps
        steps = (_embed, _after_attention, _classify, _mean_pool)
        self._embed, self._after_attention, self._classify, self._mean_pool = map(compile_step, steps)
        embeddings = bert.embeddings
        tables = (embeddings.word_embeddings, embeddings.token_type_embeddings, embeddings.position_embeddings)
        self._tables = tuple(table.weight.detach() for table in tables)
        self._norm = _pair(embeddings.LayerNorm)
        self._layers = [self._layer_weights(layer) for layer in bert.encoder.layer]
        self._head = None if bert is module else (_pair(bert.pooler.dense), _pair(module.classifier))

    @staticmethod
    def _layer_weights(layer: torch.nn.Module) -> tuple[Pair, tuple[Pair, ...]]:
        """Return the merged projection, and the weights of everything after attention."""
        attention, output = layer.attention.self, layer.attention.output
        weights, biases = zip(*map(_pair, (attention.query, attention.key, attention.value)), strict=True)
        rest = (output.dense, output.LayerNorm, layer.intermediate.dense, layer.output.dense, layer.output.LayerNorm)
        return (torch.cat(weights), torch.cat(biases)), tuple(map(_pair, rest))

    def __call__(self, tokens: Tensor, bounds: Tensor) -> Tensor:
        """Return a row for each text, from what `without_padding` gives."""
        x = self._embed(tokens, self._tables, self._norm, self._epsilon)
        for projection, rest in self._layers:
            queries, keys, values = functional.linear(x, *projection).view(len(x), 3, self._heads, -1).unbind(1)
            attended = self._attention(queries, keys, values, bounds).reshape(x.shape)
            x = self._after_attention(x, attended, rest, self._epsilon)
        return self._classify(x, bounds, *self._head) if self._head else self._mean_pool(x, tokens, bounds)


@dataclass(frozen=True, kw_only=True)
class _Recording:
    """A CUDA graph, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: Pair
    output: Tensor


class FlashPeer:
    """An `UnpaddedBert` on the GPU. It keeps a CUDA graph for every shape, which favours it over a real server."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._model = UnpaddedBert(module.to("cuda", torch.float16))
        self._recordings: dict[tuple[int, int], _Recording] = {}

    def run(self, feed: Feed) -> np.ndarray:
        """Return the output for padded texts."""
        recording = self._loaded_with(feed)
        recording.graph.replay()
        return recording.output.cpu().numpy()

    def gpu_times(self, feed: Feed, runs: int) -> list[float]:
        """Return the GPU milliseconds of each run, without the copies to and from the host."""
        recording = self._loaded_with(feed)
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(runs)]
        for start, end in events:
            start.record()
            recording.graph.replay()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in events]

    def _loaded_with(self, feed: Feed) -> _Recording:
        tokens, bounds = without_padding(feed)
        shape = (tokens.shape[1], len(bounds))
        if shape not in self._recordings:
            self._recordings[shape] = self._record((tokens.cuda(), bounds.cuda()))
        recording = self._recordings[shape]
        for on_gpu, on_host in zip(recording.inputs, (tokens, bounds), strict=True):
            on_gpu.copy_(on_host, non_blocking=True)
        return recording

    @torch.no_grad()
    def _record(self, inputs: Pair) -> _Recording:
        # Compiling, and tuning at the first runs, cannot be recorded.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self._model(*inputs)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = self._model(*inputs)
        return _Recording(graph=graph, inputs=inputs, output=output)
