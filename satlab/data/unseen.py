"""Text that only `satlab eval` scores: the test split, or any files that a user names."""

from collections.abc import Sequence
from contextlib import closing
from functools import cached_property

from satlab.data.sources.files import file_format, list_data, open_files
from satlab.data.sources.text import Document, flaw
from satlab.errors import SatlabError
from satlab.files import digest
from satlab.spec.config import Data, Source


class UnseenText:
    def __init__(self, documents: Sequence[Document] = ()) -> None:
        self.texts = [document.text for document in documents]
        self._known = set(self.texts)
        self._groups = {document.group for document in documents} - {None}

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.texts)[:16]

    def holds(self, document: Document) -> bool:
        if not self.texts:  # Hashing a long text takes time.
            return False
        return document.text in self._known or document.group in self._groups


def read_documents(pattern: str, key: str, options: Source) -> list[Document]:
    """`key` gave the pattern, and `options` say how its files are read."""
    listing = list_data(pattern, key, options)
    if all(file_format(path, options) == "text" for path in listing.paths):
        options = options.model_copy(update={"template": None, "group_by": None})
    with closing(open_files(listing, options).read()) as read:
        documents = [document for document in read if not flaw(document.text)]
    if not documents:
        raise SatlabError(f"{key}={pattern} has no text.")
    return documents


def read_test_split(data: Data) -> UnseenText:
    documents = []
    for source in data.test_sources:
        documents += read_documents(str(source.test_path), "data.test_path", source)
    return UnseenText(documents)
