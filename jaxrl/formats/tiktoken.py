"""GLM-4's original tokenizer, whose files hold tiktoken's ranks and leave the rest to its makers' code."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

RANKS_FILE = "tokenizer.model"
PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
START = ("[gMASK]", "<sop>")


def read_glm_tokenizer(folder: Path, settings: dict[str, Any]) -> Tokenizer:
    """Builds the tokenizer from its ranks and from `settings`, its tokenizer_config.json.

    transformers' converter would import torch and need tiktoken.
    """
    letters = _byte_letters()
    lines = (line.split() for line in (folder / RANKS_FILE).read_bytes().splitlines() if line.strip())
    ranks = {"".join(letters[byte] for byte in base64.b64decode(token)): int(rank) for token, rank in lines}
    # tiktoken joins the two neighbours whose result has the lowest rank, however that result was first made.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    as_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(PIECES), "isolated"), as_letters])
    tokenizer.decoder = decoders.ByteLevel()
    added = settings["added_tokens_decoder"]
    for number, token in sorted((int(key), added[key]["content"]) for key in added):
        tokenizer.add_special_tokens([AddedToken(token, normalized=False, special=True)])
        if tokenizer.token_to_id(token) != number:
            raise ValueError(f"{token} does not follow the tokens of {RANKS_FILE}")
    start = [(token, tokenizer.token_to_id(token)) for token in START]
    tokenizer.post_processor = processors.TemplateProcessing(single=[*START, "$A"], special_tokens=start)
    return tokenizer


def _byte_letters() -> dict[int, str]:
    """The letter for each byte in byte-level BPE: itself if it is visible in Latin-1, or else one from U+0100 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(letter for letter in alphabet if ord(letter) > 255)
    return {byte: chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)}


def tokenizer_file(folder: Path, config: dict[str, Any]) -> str | None:
    """The tokenizer file to read, if there is one. Outside chatglm, tokenizer.model is a SentencePiece file."""
    names = ("tokenizer.json", *[RANKS_FILE] * (config.get("model_type") == "chatglm"))
    return next((name for name in names if (folder / name).is_file()), None)
