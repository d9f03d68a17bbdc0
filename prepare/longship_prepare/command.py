"""`longship prepare`: reads the inputs, encodes them and writes the token files."""

import argparse
import os
import signal
import sys
from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from tqdm import tqdm

from longship_prepare import (
    InputError,
    escape_string,
    format_count,
    format_exception,
    print_error,
    print_warning,
)
from longship_prepare.chat import ChatFormat
from longship_prepare.decode import DECODE_FLAG, run_decoder
from longship_prepare.encoding import EncodedPart, Encoder
from longship_prepare.files import find_files
from longship_prepare.options import parse_options
from longship_prepare.reader import Reader
from longship_prepare.split import SplitWriter, is_held_out
from longship_prepare.token_file import TokenFile, check_output, is_token_file
from longship_prepare.tokenizer import load_tokenizer
from longship_prepare.tokenizer_record import write_tokenizer_record


def get_default_valid_path(train_path: Path) -> Path:
    return train_path.with_suffix(".valid" + train_path.suffix)


def get_output_paths(options: argparse.Namespace, inputs: list[Path]) -> list[Path]:
    train_path = options.out.expanduser()
    check_output(train_path, inputs, options.force)
    if not options.valid_fraction:
        return [train_path]
    valid_path = (options.valid_out or get_default_valid_path(train_path)).expanduser()
    check_output(valid_path, inputs, options.force)
    if len({path.parent.resolve() / path.name for path in (train_path, valid_path)}) == 1:
        raise InputError(f"--out and --valid-out are both {train_path}: give each its own name")
    return [train_path, valid_path]


def show_progress(
    parts: Iterable[EncodedPart], reader: Reader, inputs: list[Path]
) -> Generator[EncodedPart, None, None]:
    byte_count = sum(path.stat().st_size for path in inputs)
    with tqdm(
        total=byte_count or None, unit="B", unit_scale=True, leave=False, disable=None
    ) as bar:
        for part in parts:
            yield part
            if not bar.disable:
                bar.update(reader.get_bytes_read() - bar.n)


def require_documents(writer: SplitWriter, options: argparse.Namespace) -> None:
    document_count = sum(file.document_count for file in writer.files)
    if not document_count and writer.dropped_count:
        raise InputError(
            f"all {writer.dropped_count} documents are shorter than "
            f"--min-tokens {options.min_tokens}"
        )
    if not document_count:
        raise InputError(f"there is no document to train on in {', '.join(options.inputs[:3])}")
    if options.valid_fraction and writer.min_hash == writer.max_hash:
        raise InputError(
            "--valid-fraction holds out whole documents, and there is only 1 distinct document. "
            "A text file is one document: split it into several files (split -C 100k), or omit "
            "the flag"
        )


def warn_of_stale_validation(paths: list[Path]) -> None:
    """The file is kept, because the trainer rejects or removes any overlap with it."""
    stale_path = get_default_valid_path(paths[0])
    if stale_path.is_file() and is_token_file(stale_path) and not stale_path.samefile(paths[-1]):
        print_warning(
            f"{stale_path} is from an earlier run, and its documents are not held out of the new "
            f"{paths[0]}: remove it, or run again with --valid-fraction and --force"
        )


def print_summary(reader: Reader, writer: SplitWriter, min_tokens: int) -> None:
    counts = (f"{count} {kind.value}" for kind, count in reader.format_counts.items())
    print("files read:", ", ".join(counts))
    if writer.dropped_count:
        print(f"dropped as shorter than {min_tokens} tokens: {writer.dropped_count}")
    for file in writer.files:
        documents = format_count(file.document_count, "document")
        print(f"{escape_string(file.path)}: {documents}, {file.token_count} tokens")


def run_prepare(options: argparse.Namespace) -> None:
    inputs = find_files(options.inputs, options.text_field, options.as_text)
    paths = get_output_paths(options, inputs)
    tokenizer = load_tokenizer(options.tokenizer)
    end_id = None if options.no_eos else tokenizer.get_end_id(options.eos_token)
    chat_format = ChatFormat(tokenizer, options.chat_template, end_id)
    encoder = Encoder(tokenizer, chat_format, end_id)
    is_verbatim = options.tokenizer == "bytes"
    reader = Reader(options.text_field, options.as_text, is_verbatim, tokenizer.vocab_size)
    valid_fraction = options.valid_fraction or 0.0

    with ExitStack() as stack:

        def create_files() -> list[TokenFile]:
            files = []
            for path in paths:
                files.append(TokenFile(path, options.tokenizer, tokenizer.vocab_size))
                stack.callback(files[-1].remove_partial_file)
            return files

        is_valid = partial(is_held_out, valid_fraction=valid_fraction)
        writer = SplitWriter(create_files(), is_valid, options.min_tokens)
        parts = encoder.encode_documents(reader.read_documents(inputs))
        writer.write_documents(stack.enter_context(closing(show_progress(parts, reader, inputs))))
        if chat_format.skipped_count:
            conversations = format_count(chat_format.skipped_count, "conversation")
            print_warning(f"skipped {conversations} with no assistant turn")
        if encoder.skipped_count:
            records = format_count(encoder.skipped_count, "record")
            print_warning(f"skipped {records} of input_ids with no target")
        require_documents(writer, options)
        if valid_fraction:
            writer.fill_empty_split(create_files)
        stop_token_ids = encoder.get_stop_token_ids()
        for file in writer.files:
            write_tokenizer_record(
                file.file, tokenizer, chat_format, stop_token_ids, chat_format.has_used_template
            )
        writer.finish_files(valid_fraction)
        for file in writer.files:
            file.publish(options.force)

    warn_of_stale_validation(paths)
    print_summary(reader, writer, options.min_tokens)


def main() -> int:
    if sys.argv[1:] == [DECODE_FLAG]:
        return run_decoder()
    # As exceptions, so that the unfinished files are removed.
    for signal_number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        run_prepare(parse_options(sys.argv[1:]))
    except InputError as error:
        print_error(str(error))
        return 2
    except OSError as error:
        if error.filename:
            print_error(f"cannot use {error.filename}: {format_exception(error)}")
            return 2
        reason = os.strerror(error.errno) if error.errno else format_exception(error)
        print_error(f"cannot write the token file: {reason}")
        return 1
    return 0
