"""Sentence BLEU, and minimum Bayes risk decoding under it."""

from collections.abc import Sequence


def bleu(text: str, references: Sequence[str], order: int = 4) -> float:
    """On whitespace tokens, with NLTK's smoothing 4, as DiffuSeq and Tang et al. take it.

    >>> round(bleu("the cat sat down", ["the cat sat up"], order=2), 4)  # sqrt(3/4 · 2/3)
    0.7071
    """
    from nltk.translate import bleu_score  # Slow to import.

    smoothing = bleu_score.SmoothingFunction().method4
    words = [reference.split() for reference in references]
    return float(bleu_score.sentence_bleu(words, text.split(), [1 / order] * order, smoothing))


def consensus(texts: Sequence[str]) -> int:
    """Returns the index of the text with the highest summed BLEU against each of the others.

    >>> consensus(["a b c d x", "q r s", "a b c d e", "y b c d e"])
    2
    """
    scores = [
        sum(bleu(text, [other]) for at, other in enumerate(texts) if at != index) for index, text in enumerate(texts)
    ]
    return scores.index(max(scores))
