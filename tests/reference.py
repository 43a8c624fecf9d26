"""The method in dense float64 NumPy, straight from its description. It shares no code with the package."""

from types import SimpleNamespace

import numpy as np


def softmax(scores, allowed):
    shares = np.exp(np.where(allowed, scores, -np.inf) - np.where(allowed, scores, -np.inf).max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


class Reference:
    def __init__(self, config, tensors, windows=None, sinks=None, speeds=None, gain=1):
        """`windows` and `sinks` go by layer. Scaled RoPE is given as its radians a position, and its gain.

        `speeds` may be a list by layer, with None for no RoPE. With too few for a head, its last dimensions stay.
        """
        self.config, self.tensors = config, {name: value.astype(np.float64) for name, value in tensors.items()}
        self.layers, self.size = config["num_hidden_layers"], config["head_dim"]
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.windows, self.sinks = windows or [None] * self.layers, sinks or [0] * self.layers
        self.speeds = config["rope_theta"] ** (-np.arange(0, self.size, 2) / self.size) if speeds is None else speeds
        self.gain, self.is_gemma = gain, config["model_type"] == "gemma3_text"
        self.scale = config.get("attention_multiplier", config.get("query_pre_attn_scalar", self.size) ** -0.5)
        self.tensors["embeddings"] = self.tensors["model.embed_tokens.weight"] * (
            config["hidden_size"] ** 0.5 if self.is_gemma else config.get("embedding_multiplier", 1)
        )
        self.tensors.setdefault("lm_head.weight", self.tensors["model.embed_tokens.weight"])

    def norm(self, x, name):
        """Nothing, where there is no such norm. One that is wider than a head spans all heads."""
        weight = self.tensors.get(f"{name}.weight")
        if weight is None:
            return x
        rows = x.reshape(-1, len(weight))
        rows = rows / np.sqrt((rows**2).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return (rows * (1 + weight if self.is_gemma else weight)).reshape(x.shape)

    def qkv(self, x, name):
        if f"{name}.qkv_proj.weight" not in self.tensors:
            return [self.times(x, f"{name}.{n}_proj").reshape(len(x), -1, self.size) for n in "qkv"]
        heads = self.times(x, f"{name}.qkv_proj").reshape(len(x), -1, self.size)
        return heads[:, : self.heads], heads[:, self.heads : -self.kv_heads], heads[:, -self.kv_heads :]

    def mlp(self, x, layer_name):
        name = f"{layer_name}.mlp"
        if f"{name}.gate_up_proj.weight" in self.tensors:
            gate, up = np.split(self.times(x, f"{name}.gate_up_proj"), 2, 1)
        else:
            gate, up = self.times(x, f"{name}.gate_proj"), self.times(x, f"{name}.up_proj")
        inner = (2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3) if self.is_gemma else gate / 2
        return self.times(gate * (1 + np.tanh(inner)) / 2 * up, f"{name}.down_proj")

    def finish_layer(self, x, attended, name):
        """Add attention's output and the MLP's. `post_attention_layernorm` has two meanings, by the family."""
        share = self.config.get("residual_multiplier", 1)
        if f"{name}.post_feedforward_layernorm.weight" not in self.tensors:
            x = x + share * attended
            return x + share * self.mlp(self.norm(x, f"{name}.post_attention_layernorm"), name)
        x = x + self.norm(attended, f"{name}.post_attention_layernorm")
        output = self.mlp(self.norm(x, f"{name}.pre_feedforward_layernorm"), name)
        return x + self.norm(output, f"{name}.post_feedforward_layernorm")

    def times(self, x, name):
        return x @ self.tensors[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

    def rope(self, x, positions, layer=0):
        speeds = self.speeds[layer] if isinstance(self.speeds, list) else self.speeds
        if speeds is None:
            return x
        half = len(speeds)
        angles = np.asarray(positions)[:, None, None] * speeds
        turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles) * self.gain
        return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], -1)

    def empty(self, length):
        """[keys before RoPE or values, layer, position, head, dimension]"""
        return np.zeros((2, self.layers, length, self.kv_heads, self.size))

    def run(self, ids, positions, kv, shown=None, embeddings=None, written=None, attend=None):
        """Compute `positions` into `kv`. Returns their log-probabilities, and each layer's attention over all keys.

        `embeddings` stand in for those of the ids. `written` is [layer, row]: whether the row replaces its KV there.
        `attend` stands in for the softmax.
        """
        positions, everywhere = np.asarray(positions, int), np.arange(kv.shape[2])
        x, attention = self.tensors["embeddings"][np.asarray(ids, int)[positions]], []
        x = x if embeddings is None else np.asarray(embeddings, float)
        for layer in range(self.layers):
            name, behind = f"model.layers.{layer}", positions[:, None] - everywhere
            causal = (behind >= 0) & ((behind < (self.windows[layer] or np.inf)) | (everywhere < self.sinks[layer]))
            q, k, v = self.qkv(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn")
            q, k = self.norm(q, f"{name}.self_attn.q_norm"), self.norm(k, f"{name}.self_attn.k_norm")
            rows = slice(None) if written is None else written[layer]
            kv[0, layer, positions[rows]], kv[1, layer, positions[rows]] = k[rows], v[rows]
            keys, values = (np.repeat(each, self.heads // self.kv_heads, 1) for each in kv[:, layer])
            scores = np.einsum("qhd,khd->hqk", self.rope(q, positions, layer), self.rope(keys, everywhere, layer))
            scores *= self.scale
            attention.append(softmax(scores, causal))
            shares = (attend or softmax)(scores, causal if shown is None else causal & shown[layer])
            attended = np.einsum("hqk,khd->qhd", shares, values).reshape(len(x), -1)
            x = self.finish_layer(x, self.times(attended, f"{name}.self_attn.o_proj"), name)
        logits = self.times(self.norm(x, "model.norm"), "lm_head") / self.config.get("logits_scaling", 1)
        return np.log(softmax(logits, True)), np.array(attention)

    def full(self, ids):
        return self.run(ids, range(len(ids)), self.empty(len(ids)))[0]

    def encode(self, chunk, preamble):
        ids = [*preamble[: self.config["max_position_embeddings"] - len(chunk)], *chunk]
        self.run(ids, range(len(ids)), kv := self.empty(len(ids)))
        return kv[:, :, -len(chunk) :]

    def embed(self, ids):
        return self.tensors["embeddings"][list(ids)]

    def encode_embeddings(self, embeddings):
        self.run([0] * len(embeddings), range(len(embeddings)), kv := self.empty(len(embeddings)), None, embeddings)
        return kv

    def answer_over(self, prompt, chunks_kv, answer, recomputed=(), attend=None):
        """The log-probabilities at each token of `answer`, with this KV in place of the chunks'.

        The KV may have more rows than the chunks have ids. `recomputed` has a set of positions for each layer.
        """
        start, end = len(prompt.prefix), len(prompt.prefix) + chunks_kv.shape[2]
        chunk_ids = [id for chunk in prompt.chunks for id in chunk]
        ids = [*prompt.prefix, *np.resize(chunk_ids, end - start), *prompt.question, *answer[:-1]]
        kv = self.empty(len(ids))
        kv[:, :, start:end] = chunks_kv
        rows = np.array([*range(start), *sorted(set().union(*recomputed)), *range(end, len(ids))])
        written = [(rows < start) | (rows >= end) | np.isin(rows, list(each)) for each in recomputed]
        return self.run(ids, rows, kv, written=written or None, attend=attend)[0][-len(answer) :]

    def digest(self, chunk, instruction, share):
        """[layer, token]: whether the probe sees it."""
        if share in (0, 1):
            return np.full((self.layers, len(chunk)), bool(share))
        most, scores = self.config["max_position_embeddings"] - len(instruction), []
        for piece in (chunk[start : start + most] for start in range(0, len(chunk), most)):
            ids = [*piece, *instruction]
            attention = self.run(ids, range(len(ids)), self.empty(len(ids)))[1]
            scores.append(np.tril(attention, -1)[:, :, -max(len(instruction), 1) :].max((1, 2))[:, : len(piece)])
        shown = np.zeros((self.layers, len(chunk)), bool)
        for layer, row in enumerate(np.concatenate(scores, 1)):
            best = sorted(range(4, len(chunk)), key=lambda token: (-row[token], token))
            shown[layer, :4] = shown[layer, best[: max(int(len(chunk) * share) - 4, 0)]] = True
        return shown

    def features(self, prompt, line_ends):
        """[chunk token, 18], a token at a time. `line_ends` has the ids whose text ends a line."""
        rows, earlier, start = [], [], len(prompt.prefix)
        pairs = lambda ids: list(zip([None, *ids], ids, strict=False))
        for chunk in prompt.chunks:
            depths = [np.interp(np.log1p(start), np.log1p([24, 100, 300, 900]), one) for one in np.eye(4)]
            shallow, continues = depths[0], bool(earlier) and earlier[-1] not in line_ends
            chunk_pairs = pairs([*earlier, *chunk])[len(earlier) :]
            for offset, (id, pair) in enumerate(zip(chunk, chunk_pairs, strict=True)):
                fades = np.exp(-offset / np.array([2, 12, 64]))
                rare = max(1 + np.log((id + 1) / self.config["vocab_size"]) / 5, 0)
                seen = id in earlier and id not in chunk[:offset]
                seen_pair = pair in pairs(earlier) and pair not in chunk_pairs[:offset]
                by_offset = [*fades * shallow, *fades * (1 - shallow), *fades * continues, continues]
                rows.append([*depths, *by_offset, rare * shallow, rare * (1 - shallow), rare * seen, rare * seen_pair])
            earlier += chunk
            start += len(chunk)
        return np.array(rows)

    def blend_rounds(self, prompt, answer, ratio, layers, preamble, instruction=(), digest=1.0, drift=None):
        """As `blend`, for a prompt with gaps, rounds and sources. Each round is finished before the next."""
        ids, chunks = list(prompt.prefix), []
        for index, chunk in enumerate(prompt.chunks):
            whole, offset, context, _ = prompt.sources[index] if prompt.sources else (chunk, 0, (), True)
            chunks.append((np.arange(len(chunk)) + len(ids), whole, slice(offset, offset + len(chunk)), context))
            ids += [*chunk, *(prompt.gaps[index] if index < len(prompt.gaps) else ())]
        size = len(ids) + len(prompt.question)
        ids += [*prompt.question, *answer[:-1]]
        kv, shown, done, selected = self.empty(len(ids)), np.ones((self.layers, len(ids)), bool), 0, []
        for end in prompt.round_ends or [size]:
            own = [chunk for chunk in chunks if done <= chunk[0][0] < end]
            if not own:
                continue
            for at, whole, rows, context in own:
                kv[:, :, at] = self.encode(whole, [*preamble, *context])[:, :, rows]
                shown[:, at] = self.digest(whole, instruction, digest)[:, rows]
            cached = np.concatenate([at for at, *_ in own])
            if done < cached[0]:
                self.run(ids, range(done, cached[0]), kv)
            text = [position for position in range(cached[0], end) if position not in cached]
            if drift is None:
                attention = self.run(ids, text, kv.copy(), shown)[1][list(layers)]
                scores = attention[:, :, np.array(text) > cached[-1]].mean((0, 1, 2))[cached]
            else:
                self.run(ids, range(end), fresh := self.empty(len(ids)))
                scores = ((fresh - kv)[drift, 1, cached] ** 2).sum((1, 2))
                kv[:, 1, cached] = fresh[:, 1, cached]
            best = sorted(cached[np.argsort(-scores, kind="stable")[: max(1, int(len(cached) * ratio))]].tolist())
            self.run(ids, sorted(best + text), kv)
            shown[:, best], selected, done = True, selected + best, end
        logprobs = self.run(ids, range(min(done, size - 1), len(ids)), kv)[0]
        return SimpleNamespace(selected=selected, logprobs=logprobs[-len(answer) :])

    def blend(
        self, prompt, answer, ratio, layers=None, digest=1.0, preamble=(), instruction=(),
        drift=None, given=None, learned=None, features=None, reduce=np.mean,
    ):  # fmt: skip
        """The selection, its scores, and the log-probabilities at each token of `answer`.

        The scores are the question's attention, unless they are `given`, or are the `drift` of keys (0) or values (1).
        """
        start, end = len(prompt.prefix), len(prompt.prefix) + sum(map(len, prompt.chunks))
        size = end + len(prompt.question)
        ids = [*prompt.prefix, *(id for chunk in prompt.chunks for id in chunk), *prompt.question, *answer[:-1]]
        kv, shown, at = self.empty(len(ids)), np.ones((self.layers, len(ids)), bool), start
        if start:
            self.run(ids, range(start), kv)
        for chunk in filter(None, prompt.chunks):
            kv[:, :, at : at + len(chunk)] = self.encode(chunk, preamble)
            shown[:, at : at + len(chunk)] = self.digest(chunk, instruction, digest)
            at += len(chunk)
        scores = np.zeros(end - start)
        if learned:
            if learned.kv_map:
                down, up = (each.astype(float) for each in learned.kv_map)
                places = np.stack([features[:, 0], 1 - features[:, 0]])
                low_rank = np.einsum("clthd,lprchd,pt->ltpr", kv[:, :, start:end], down, places)
                kv[:, :, start:end] += np.einsum("ltpr,lprchd->clthd", low_rank, up)
            kv[:, :, start:end] += np.einsum("tf,lfchd->clthd", features, learned.correction.astype(float))
        if given is not None:
            scores = np.asarray(given, float)
        elif drift is not None:
            self.run(ids, range(end), fresh := self.empty(len(ids)))
            scores = ((fresh - kv)[drift, 1, start:end] ** 2).sum((1, 2))
            kv[:, 1, start:end] = fresh[:, 1, start:end]
        elif learned:
            attention = self.run(ids, range(end, size), kv.copy(), shown)[1][list(learned.layers), :, :, start:end]
            both = np.stack([attention.mean(2), attention[:, :, -2:].mean(2)])
            scores = (both * learned.heads[..., None]).sum(0).mean((0, 1)) * np.exp(features @ learned.staleness)
        elif prompt.question and ratio > 0:
            offset, length = prompt.question_span or (0, len(prompt.question))
            attention = self.run(ids, range(end, size), kv.copy(), shown)[1]
            measured = attention[list(layers or range(self.layers)), :, offset : offset + length, start:end]
            scores = reduce(measured, (1, 2)).mean(0)
        count = min(end - start, max(1, int((end - start) * ratio))) if ratio > 0 else 0
        best = sorted(range(start, end), key=lambda position: (-scores[position - start], position))[:count]
        selected = sorted(set(best) - {size - 1})
        logprobs = self.run(ids, [*selected, *range(min(end, size - 1), len(ids))], kv)[0]
        return SimpleNamespace(selected=selected, scores=scores, logprobs=logprobs[-len(answer) :], kv=kv)
