"""Splits, such as train and test, as the names of files and folders show them.

The outermost name on a path that has a split's word decides, so a folder wins over the files in it.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from snapshot_io._base.errors import Problem
from snapshot_io._catalog.discovery import ending_of

ALL = "all"
_SPELLINGS = (
    "train training",
    "test testing",
    "val valid validation",
    "dev",
    "eval evaluation",
    "trainval",
    "holdout heldout",
)
_ROLES = {word: words.split()[0] for words in _SPELLINGS for word in words.split()}
_HELD_OUT = ("test", "val", "validation")  # These are a split even beside data that is named for none.
_EDGE = r"(?:(?<![^\W\d_])|(?![^\W\d_])|(?<=[a-z])(?=[A-Z]))"
_TOKEN = re.compile(r"[^\W_]+")
# What tells the files of one split apart, and not one split from another: numbers, hashes and words for a file.
_FILLER = re.compile(
    r"(data|dataset|set|split|part|shard|chunk|batch|file|of|snappy|gz|gzip|zst|zstd|zlib|zz|bz2|xz)?\d*"
    r"|[0-9a-f]{8,}|(?=.*\d)([0-9a-f]{4}|\w{6,})",
    re.IGNORECASE,
)
_PARTITION = re.compile(r"(?<![^/])(?![^/=]*(?i:split|set))([^/=]+=)[^/]*(?=/)")  # Such as env=test.
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}[^/]*")  # On Hugging Face's hub, this names a split of any name.
_LISTED = 20


class SourceSplit(NamedTuple):
    """The split that a source file belongs to."""

    name: str
    folder: str = ""  # The start of a file's path, up to the slash after the split's folder, if it has one.


class Mention(NamedTuple):
    """A split's word in the name of a file or a folder, with the telling words before and after it."""

    word: str
    folder: str = ""
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    label: str = ""  # All those words, as they are written.
    end: int = 0  # Where in the path the search for another word would go on.
    is_split: bool = True  # False for a folder that only lies beside a split's.

    @property
    def role(self) -> str:
        return _ROLES.get(self.word, self.word)

    @property
    def is_bare(self) -> bool:
        return not self.before and not self.after


class Splits:
    """The splits in a source's paths. `asked` counts as a split's word too, and `inside` names the paths' folder.

    `has_classes` is for files that each become an element, whose folders may be classes with names such as "train".
    """

    def __init__(
        self, paths: Sequence[str], asked: str | None = None, has_classes: bool = False, inside: str = ""
    ) -> None:
        self._paths, self._asked, self._has_classes = paths, asked, has_classes
        self._own_word = None if asked is None or asked == ALL or asked.lower() in _ROLES else asked.lower()
        words = [re.escape(self._own_word) + r"(?!(?<=\d)\d)"] if self._own_word else []
        words += sorted(_ROLES, key=len, reverse=True)
        self._word = re.compile(rf"{_EDGE}(?i:({'|'.join(words)})(?:set|data|dataset)?){_EDGE}")
        self._is_worth_a_look = re.compile("|".join(words)).search  # Many times as quick.
        self._in_folders: dict[tuple[str, int], Mention | None] = {}
        self.mentions = self._mentions(list(map(self._without_partitions, paths)), 0)
        self.are_several = self._are_several(paths, self.mentions)
        self.of_source = None if self.are_several else self._of_source(inside)
        if self.of_source is not None:
            self.mentions = [self.of_source] * len(paths)
        elif not has_classes and len({mention and mention.role for mention in self.mentions}) > 1:
            self.are_several |= any(m and m.word in _HELD_OUT and m.is_bare for m in self.mentions)

    def _without_partitions(self, path: str) -> str:
        """Their values are columns, and a split only if it is asked for."""
        if "=" not in path:
            return path
        if self._asked is None or self._asked == ALL:
            return _PARTITION.sub(lambda found: "_" * len(found[0]), path)
        return _PARTITION.sub(lambda found: "_" * len(found[1]) + found[0][len(found[1]) :], path)

    def _of_source(self, name: str) -> Mention | None:
        """A source such as data/test is that split. But one called dev may well hold train.jsonl."""
        mention = self._mention(f"{name}/", 0)
        if mention is None or not mention.is_bare or all(m and m.is_bare for m in self.mentions):
            return None
        is_asked = self._asked is None or self._asked == ALL or Mention(self._asked.lower()).role == mention.role
        return mention._replace(folder="") if is_asked else None

    def _mentions(self, paths: Sequence[str], start: int) -> list[Mention | None]:
        found = [self._mention(path, start) for path in paths]
        groups: dict[str, list[int]] = defaultdict(list)
        for number, mention in enumerate(found):
            if mention is not None and mention.word != self._own_word:
                is_plain_folder = mention.folder and mention.is_bare
                groups[("/" if is_plain_folder else " ") + paths[number][: mention.end]].append(number)
        # A name with several splits below it, such as training_data/, is the whole data set's.
        for head, numbers in groups.items():
            if len(numbers) > 1 and (len(numbers) == len(paths) or head[0] == " "):
                below = [paths[number] for number in numbers]
                if self._are_several(below, inner := self._mentions(below, len(head) - 1)):
                    for number, mention in zip(numbers, inner, strict=True):
                        found[number] = mention
        return self._with_neighbours(paths, found)

    def _mention(self, path: str, start: int) -> Mention | None:
        if not self._is_worth_a_look(path.lower()):
            return None
        folder = path[: path.rfind("/") + 1]
        if (folder, start) not in self._in_folders:
            self._in_folders[folder, start] = self._first_in(folder, start)
        return self._in_folders[folder, start] or self._first_in(path, max(start, len(folder)))

    def _first_in(self, path: str, start: int) -> Mention | None:
        if (match := self._word.search(path, start)) is None:
            return None
        word, first = match[1].lower(), max(start, path.rfind("/", 0, match.start()) + 1)
        folder = path[: path.find("/", match.end()) + 1]
        if self._has_classes and not folder:
            return Mention(word, end=match.end())  # The rest of such a name is the element's own.
        ending = "" if folder else ending_of(path)
        before, after = (
            [token for token in tokens if not _FILLER.fullmatch(token[0]) and token[0].lower() != ending]
            for tokens in (
                _TOKEN.finditer(path, first, match.start()),
                _TOKEN.finditer(path, match.end(), len(folder or path)),
            )
        )
        label = path[[*before, match][0].start() : [match, *after][-1].end()]
        words_before, words_after = (tuple(token[0].lower() for token in tokens) for tokens in (before, after))
        return Mention(word, folder, words_before, words_after, label, len(folder) or match.end())

    def _with_neighbours(self, paths: Sequence[str], found: list[Mention | None]) -> list[Mention | None]:
        """What lies beside a split, in the same form, is one too, such as unlabelled/ beside train/."""
        roles_in: dict[str, set[str]] = defaultdict(set)
        hub_folders = set()
        for path, mention in zip(paths, found, strict=True):
            if mention is not None and mention.folder:
                roles_in[mention.folder[: mention.folder.rfind("/", 0, -1) + 1]].add(mention.role)
            elif mention is not None and mention.is_bare and _HUB_SHARD.fullmatch(posixpath.basename(path)):
                hub_folders.add(posixpath.dirname(path))
        for number, (path, mention) in enumerate(zip(paths, found, strict=True) if roles_in or hub_folders else ()):
            above, name = "", ""
            for part in path.split("/")[:-1]:
                if above in roles_in:
                    name = part
                    break
                above += part + "/"
            if name and (mention is None or self._gives_way(mention, f"{above}{name}/", roles_in[above])):
                found[number] = Mention(name, f"{above}{name}/", is_split=False)
            elif mention is None and posixpath.dirname(path) in hub_folders:
                shard = _HUB_SHARD.fullmatch(posixpath.basename(path))
                found[number] = Mention(shard[1]) if shard else None
        return found

    def _gives_way(self, mention: Mention, folder: str, roles_beside: Collection[str]) -> bool:
        if mention.folder:
            return len(mention.folder) > len(folder) and mention.role in roles_beside
        return self._has_classes or mention.role in roles_beside

    def _are_several(self, paths: Sequence[str], mentions: Sequence[Mention | None]) -> bool:
        """Any name may have such a word by chance. It takes two in names of one form, or one in most of the names."""
        named = {mention for mention in mentions if mention is not None and mention.is_split}
        if len({mention.role for mention in named}) < 2:
            return False
        has_folders = any(mention.folder for mention in named)
        is_named = {}
        for path, mention in zip(paths, mentions, strict=True):
            place = posixpath.dirname(path) if mention is None and has_folders else path
            is_named[(mention and mention.folder) or place] = mention in named
        share = sum(is_named.values()) / len(is_named)
        has_pair = len({(m.role, m.before, m.after) for m in named}) > len({(m.before, m.after) for m in named})
        return share > 0.5 or (has_pair and (share > 0.2 or not self._has_classes))

    def of_each(self) -> list[SourceSplit | None]:
        """A split goes by its word, unless that would join two, such as test_easy and test_hard."""
        mentions = set(filter(None, self.mentions))
        forms = defaultdict(set)
        for mention in mentions:
            forms[mention.role].add((bool(mention.before), mention.after))
        splits: dict[Mention | None, SourceSplit] = {
            m: SourceSplit(m.word if m.is_bare or len(forms[m.role]) == 1 else m.label, m.folder) for m in mentions
        }
        return list(map(splits.get, self.mentions))

    def chosen(self, source: str) -> list[bool]:
        """Whether each path belongs to what was asked for. Raises ValueError if that is unclear."""
        if self._asked is None and not self.are_several:
            return [True] * len(self._paths)
        if self._asked == ALL and any(self.mentions):
            return [mention is not None for mention in self.mentions]
        role = Mention((self._asked or "").lower()).role
        own = {mention for mention in self.mentions if mention is not None and mention.role == role}
        if not own:
            raise self.not_chosen(source)
        if any(mention.is_bare for mention in own) and len({(m.word, m.before, m.after) for m in own}) > 1:
            pairs = [(m, path) for m, path in zip(self.mentions, self._paths, strict=True) if m and m in own]
            listed = _listed([path for _, path in sorted(pairs, key=lambda pair: pair[0].is_bare)])
            what = f"In {source} it isn't clear which of these files belong to the split {self._asked!r}: {listed}."
            raise ValueError(Problem(what, "Pass those that do, or their folder, by a pattern or as a list."))
        return [mention in own for mention in self.mentions]

    def not_chosen(self, source: str) -> ValueError:
        if not (names := sorted({split.name for split in self.of_each() if split is not None})):
            what = f"{source} has no split {self._asked!r}: no file or folder there is named for one."
            return ValueError(Problem(what, "Leave the split out, or pass the files by a pattern."))
        if len(names) == 1 and self._asked is None:
            other = self._paths[self.mentions.index(None)]
            what = f"{source} has the split {names[0]!r}, beside other data such as {other}."
            return ValueError(Problem(what, "Pass the files to import by a pattern, or as a list."))
        return _no_such_split(source, names, self._asked)


def without_split_words(name: str) -> str:
    return re.sub(rf"{_EDGE}(?i:{'|'.join(sorted(_ROLES, key=len, reverse=True))}){_EDGE}", " ", name)


def chosen_among(source: str, names: Collection[str], asked: str | None) -> list[str]:
    """The splits to import from a data set that lists its own."""
    if asked == ALL or (asked is None and len(names) == 1):
        return list(names)
    if asked is None or asked not in names:
        raise _no_such_split(source, names, asked)
    return [asked]


def _no_such_split(source: str, names: Collection[str], asked: str | None) -> ValueError:
    listed = f"the split{'s' * (len(names) != 1)} {_listed(list(map(repr, names)))}"
    what = f"{source} has {listed}." if asked is None else f"{source} has no split {asked!r}, only {listed}."
    advice = "Choose one with {}, or pass {} for all of them, with a field that names each element's split."
    return ValueError(Problem(what, advice.format("split=", 'split="all"'), advice.format("--split", "--split all")))


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items[:_LISTED]) + (f" and {len(items) - _LISTED:,} more" if len(items) > _LISTED else "")
