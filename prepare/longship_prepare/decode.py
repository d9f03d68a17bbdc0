"""Decodes token ids for `longship inspect --show`, which runs this as `longship-prepare --decode`.

Standard input is a JSON object: `tokenizer` is the text of a tokenizer.json, `added_tokens` maps
further ids to their text, and `documents` lists each document's segments of ids. Standard output
is the same nested list, with each segment's text in place of its ids.
"""

import json
import sys
from itertools import groupby

import tokenizers

from longship_prepare import format_exception, print_error

DECODE_FLAG = "--decode"

# A decoder treats the start of a text specially: Llama 2's removes a space there.
CONTEXT_TOKEN_COUNT = 4


class Decoder:
    def __init__(self, tokenizer_json: str, added_tokens: dict[str, str]) -> None:
        self.tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
        self.added_tokens = added_tokens

    def has_token(self, token_id: int) -> bool:
        return self.tokenizer.id_to_token(token_id) is not None

    def decode_after(self, context: list[int], ids: list[int]) -> str:
        """Returns the text that `ids` add to that of `context`."""
        prefix = self.tokenizer.decode(context, skip_special_tokens=False)
        text: str = self.tokenizer.decode(context + ids, skip_special_tokens=False)
        if text.startswith(prefix):
            return text[len(prefix) :]
        return self.decode_after([], ids)  # the boundary lies inside a character

    def decode_document(self, segments: list[list[int]]) -> list[str]:
        texts: list[str] = []
        context: list[int] = []
        for segment in segments:
            parts = []
            for is_known, group in groupby(segment, self.has_token):
                ids = list(group)
                if is_known:
                    parts.append(self.decode_after(context, ids))
                    context = (context + ids)[-CONTEXT_TOKEN_COUNT:]
                else:
                    parts += [self.added_tokens.get(str(value), f"<id {value}>") for value in ids]
            texts.append("".join(parts))
        return texts


def run_decoder() -> int:
    request = json.load(sys.stdin.buffer)
    try:
        decoder = Decoder(request["tokenizer"], request["added_tokens"])
    except Exception as error:  # the library raises nothing narrower
        print_error(f"warning: cannot load the dataset's tokenizer.json: {format_exception(error)}")
        return 2
    json.dump([decoder.decode_document(segments) for segments in request["documents"]], sys.stdout)
    return 0
