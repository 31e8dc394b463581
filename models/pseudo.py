"""Offline use of unlabeled features: rounds of pseudo labels, with all the rows in view."""

from models.arrays import Array
from models.examples import Examples
from models.head import Head


def learn_unlabeled(head: Head, features: Array) -> Head:
    for start in range(0, len(features), 1000):
        part = features[start : start + 1000]
        head = head.teach(Examples(part, [None] * len(part)))
    return head
