from modelgym_cli.graph.analysis.symbolic_sizes import Symbols, exact_quotient, product

SYMBOLS = Symbols()
BATCH = SYMBOLS.named("batch")
SEQUENCE = SYMBOLS.named("sequence")


def test_equal_products_compare_equal():
    assert product([BATCH, 6, SEQUENCE]) == product([2, SEQUENCE, BATCH, 3])
    assert product([BATCH, 0]) == 0


def test_a_quotient_must_be_exact_in_every_run():
    whole = product([BATCH, SEQUENCE, 12])
    assert exact_quotient(whole, product([BATCH, 12])) == SEQUENCE
    assert exact_quotient(whole, product([BATCH, SEQUENCE, 4])) == 3
    assert exact_quotient(whole, 5) is None
    assert exact_quotient(BATCH, SEQUENCE) is None


def test_equal_sums_compare_equal():
    assert SYMBOLS.total([BATCH, BATCH]) == product([2, BATCH])
    assert SYMBOLS.total([BATCH, 1, SEQUENCE]) == SYMBOLS.total([SEQUENCE, BATCH, 1])
    assert SYMBOLS.total([BATCH, 1]) != SYMBOLS.total([BATCH, 2])


def test_a_broadcast_of_two_symbols_is_neither_since_either_may_be_1():
    (both,) = SYMBOLS.broadcast([(BATCH,), (SEQUENCE,)])
    assert both not in (BATCH, SEQUENCE)
    assert SYMBOLS.broadcast([(both,), (BATCH,)]) == (both,)


def test_a_table_cut_to_a_length_broadcasts_to_that_length():
    positions = (SYMBOLS.minimum(512, SEQUENCE), 8)
    assert SYMBOLS.broadcast([positions, (BATCH, SEQUENCE, 1)]) == (BATCH, SEQUENCE, 8)
