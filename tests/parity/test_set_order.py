"""A set of strings cannot keep its order, so numbering one that is sent is refused. Nothing else about sets is."""

NOTEBOOK = """
import functools, types
words, ids = {"the", "quick", "fox"}, {3, 1, 2}
class Vocabulary:
    def __init__(self, words): self.words = words
    @property
    def index(self): return dict(enumerate(self.words))
    def tokens(self): return self.words
    def size(self): return len(self.words)
class Rows:
    def __init__(self): self.labels = {"cat", "dog"}
    def __getitem__(self, n): return list(self.labels)[n]
def number(tokens, start=0): return dict(enumerate(tokens, start))
def by_default(tokens=words): return list(tokens)
listed = lambda tokens: list(tokens)
vocabulary, loader = Vocabulary(words), types.SimpleNamespace(rows=Rows())
bound, groups = functools.partial(number, words), [words]
"""
REFUSED = [
    "list(words)",
    "[n for n, _ in zip(range(3), words)]",
    "same = words; enumerate(same)",
    "for group in groups: list(group)",
    "number(tokens=words)",
    "by_default()",
    "listed(words)",
    "bound()",
    "vocabulary.index",
    "list(vocabulary.tokens())",
    "Vocabulary(words).index",
    "print(loader)",
    "class Own:\n    def __init__(self, s): self.s = s\n    def all(self): return list(self.s)\nOwn(words).all()",
    "def own(): return list(words)\nown()",
]
ALLOWED = [
    "list(ids)",
    "sorted(list(words))",
    "vocabulary.size()",
    "number(sorted(words))",
    "by_default(['a'])",
    "Vocabulary(['a']).index, len(words)",
    "Vocabulary(set(words)).index",
    "vocabulary.words = sorted(words); vocabulary.index",
    "def unused(): return list(words)",
    "def loop(n): return loop(n) if n else len(words)\nloop(0)",
]


def test_only_numbering_a_sent_set_of_strings_is_refused(kernel):
    kernel.run(NOTEBOOK)
    for code in REFUSED:
        assert "Use sorted(" in str(kernel.attempt(f"%%train --dry-run\n{code}").error), code
    for code in ALLOWED:
        assert not kernel.attempt(f"%%train --dry-run\n{code}").error, code
