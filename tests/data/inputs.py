"""Small inputs for the data tests."""

import io
import json
import random
import struct

import numpy as np

from monarch_slurm.data.corpus_builder import build_corpus
from monarch_slurm.data.dataset import TokenDataset
from monarch_slurm.recipe.schema import DataSection, ModelSection, Recipe, RunSection, TrainSection

PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["the", "king", "queen", "shall", "speak,", "naïve", "日本", "42", "night.\n", "\n\nO"]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def texts(count, words=30, seed=0):
    choose = random.Random(seed)
    return [" ".join(choose.choices(WORDS, k=choose.randint(1, words))) for _ in range(count)]


def json_lines(values, field="text"):
    return "".join(json.dumps({field: v}, ensure_ascii=False) + "\n" for v in values).encode(
        errors="backslashreplace"
    )


def parquet_of(records, schema=None):
    import pyarrow.parquet

    file = io.BytesIO()
    table = pyarrow.Table.from_pylist(records)
    pyarrow.parquet.write_table(table.cast(schema) if schema else table, file, row_group_size=25)
    return file.getvalue()


def turns(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(contents)]


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def save_tokenizer(folder, size=300, spaces_first=False, **config):
    """Adds BOS. With `spaces_first` it prefixes a space to each text, as Llama 2's does."""
    from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers
    from tokenizers.pre_tokenizers import ByteLevel

    made = Tokenizer(models.BPE())
    made.pre_tokenizer, made.decoder = ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if spaces_first:
        made.normalizer = normalizers.Prepend(" ")
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=ByteLevel.alphabet(),
        show_progress=False,
    )
    made.train_from_iterator(texts(50), trainer)
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    made.enable_truncation(8)  # published files do this, and it must not cut documents
    folder.mkdir(exist_ok=True)
    made.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE, **config}
    write(folder / "tokenizer_config.json", json.dumps(config))
    return str(folder)


def write_megatron(prefix, documents, dtype="<u2"):
    """Each document is a list of sequences."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    write(prefix.with_suffix(".bin"), b"".join(sequence.tobytes() for sequence in sequences))
    firsts = np.cumsum([0, *map(len, documents)])
    write_index(prefix, [len(sequence) for sequence in sequences], firsts, dtype)
    return str(prefix)


def write_index(prefix, lengths, firsts, dtype):
    code = {"<u2": 8, "<i4": 4}[dtype]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(firsts))
    offsets = np.cumsum([0, *lengths[:-1]]) * np.dtype(dtype).itemsize
    arrays = np.array(lengths, "<i4"), offsets.astype("<i8"), np.array(firsts, "<i8")
    write(prefix.with_suffix(".idx"), header + b"".join(array.tobytes() for array in arrays))


def recipe_of(*files, seq_len=8, vocab_size=None, seed=0, eval_samples=None, **data):
    return Recipe(
        run=RunSection(seed=seed),
        model=ModelSection(seq_len=seq_len, vocab_size=vocab_size),
        data=DataSection(files=[str(file) for file in files], **data),
        train=TrainSection(eval_samples=eval_samples),
    )


def samples_of(home, *files, tokenizer=None, **settings):
    recipe = recipe_of(*files, **settings)
    return TokenDataset(recipe, build_corpus(recipe, home, tokenizer), home)


def as_released(corpus, fingerprint):
    """The corpus as release 0.2.0 stored it in `recipe.json`, with the fingerprint it computed."""
    sources = [
        {
            "name": source.name,
            "share": source.share,
            "parts": [{"kind": p.kind, "path": p.path, "length": p.length} for p in source.parts],
        }
        for source in corpus.sources
    ]
    vocabulary = {"tokenizer": corpus.tokenizer, "vocab_size": corpus.vocab_size}
    return {"files": corpus.files, "sources": sources, "fingerprint": fingerprint, **vocabulary}


def stored_tokens(folder):
    """Reads a prepared folder as its documentation says, without the package."""
    dtype = json.loads((folder / "prepared.json").read_text())["dtype"]
    shards = [np.memmap(path, dtype, "r") for path in sorted(folder.glob("tokens-*"))]
    return np.concatenate(shards).tolist()


def stored_files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
