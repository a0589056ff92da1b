"""Answers questions from a few passages with a sentence encoder, which is an engine or an ONNX file.

python examples/search.py MODEL [QUESTION...]
"""

import sys

from modelgym_cli import Pipeline

PASSAGES = [
    "Water boils at 100 degrees Celsius at sea level.",
    "The Nile flows north through eleven countries to the Mediterranean.",
    "Bread rises because yeast turns sugar into carbon dioxide.",
    "A GPU runs thousands of threads at once.",
    "Cheetahs can sprint at about 100 kilometres an hour.",
]
QUESTIONS = ["Which animal is the fastest?", "Why does dough grow?", "Tell me about a river in Africa."]

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    questions = sys.argv[2:] or QUESTIONS
    with Pipeline(sys.argv[1], normalize=True) as embed:
        cosines = embed(questions) @ embed(PASSAGES).T
    for question, row in zip(questions, cosines, strict=True):
        print(f"{question}\n    {PASSAGES[row.argmax()]} (cosine {row.max():.2f})")
