from modelgym_cli.graph.analysis.shape_inference import SymbolicShapes
from tests.graph.speed.checks import optimized, optimized_transformer
from tests.support.graphs import i64, normal, write


def test_all_layers_share_one_mask_of_keys():
    result = optimized_transformer(mask="square")
    (mask,) = {softmax.inputs[0].producer().inputs[1] for softmax in result.nodes("Softmax")}
    assert SymbolicShapes(result.model).dims(mask)[1:3] == (1, 1)


def test_a_shared_mask_is_made_before_its_first_use_whatever_the_order_of_the_softmaxes():
    text = """g (float[batch, 5, 8] x, float[batch, 1, 5] keys) => (float[batch, 5, 8] y) {
        n = Shape<end = 1>(x)
        square = Concat<axis = 0>(n, fives)
        wide = Expand(keys, square)
        mask = Neg(wide)
        t = Transpose<perm = [0, 2, 1]>(x)
        q = MatMul(x, w)
        scores = MatMul(q, t)
        other = MatMul(x, t)
        a = Add(scores, mask)
        b = Add(other, mask)
        pb = Softmax(b)
        pa = Softmax(a)
        ya = MatMul(pa, x)
        yb = MatMul(pb, x)
        y = Add(ya, yb)
    }"""
    write("m.onnx", text, w=normal(8, 8), fives=i64([5, 5]))
    assert optimized("m.onnx", {"x": normal(2, 5, 8), "keys": normal(2, 1, 5)}).applied["narrow-masks"] == 2


def test_a_mask_that_widens_the_scores_is_declined():
    text = """g (float[1, 5, 8] x, float[1, 1, 5] keys) => (float[3, 5, 8] y) {
        mask = Expand(keys, wider)
        t = Transpose<perm = [0, 2, 1]>(x)
        scores = MatMul(x, t)
        masked = Add(scores, mask)
        p = Softmax(masked)
        y = MatMul(p, x)
    }"""
    result = optimized(write("m.onnx", text, wider=i64([3, 5, 5])), {"x": normal(1, 5, 8), "keys": normal(1, 1, 5)})
    assert "narrow-masks" not in result.applied
    assert result.declined["narrow-masks"] == {"the scores' shape is not known to cover the mask's": 1}
