import bz2
import gzip
import hashlib
import io
import lzma
import pathlib
import re
import tarfile

import jax
import numpy as np
from absl.testing import parameterized

from jaxdist import recipes

X = np.arange(60).reshape(20, 3)
Y = np.arange(20) % 4


def npz(**arrays):
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    return stream.getvalue()


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def joined(batches, key):
    return np.concatenate([batch[key] for batch in batches])


class RecipeTest(parameterized.TestCase):
    def file(self, content):
        return self.create_tempfile(content=content, mode="wb").full_path


class ClassifierTest(RecipeTest):
    def test_the_digits_come_with_their_credit(self):
        folder = pathlib.Path(recipes.__file__).parent / "data"
        self.assertRegex((folder / "README.md").read_text(), r"(?s)Alpaydin.*CC BY 4\.0")
        with np.load(folder / "digits.npz") as digits:
            self.assertEqual((digits["x"].shape, digits["x"].max()), ((1797, 8, 8), 16))
            counts = [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
            np.testing.assert_array_equal(np.bincount(digits["y"]), counts)

    @parameterized.parameters(1, 5, 16, 40)
    def test_each_epoch_has_every_training_row_once(self, batch_size):
        path = self.file(npz(x=X, y=Y))
        recipe = recipes.classifier(path, batch_size=batch_size)
        batches = [recipe.train_batch(step) for step in range(32)]
        self.assertEqual({len(batch["x"]) for batch in batches}, {batch_size})
        rows, test = (joined(b, "x")[:, 0].astype(int) // 3 for b in (batches, recipe.test_batches))
        self.assertLen(test, 4)
        np.testing.assert_array_equal(joined(batches, "y"), Y[rows])
        for epoch in rows.reshape(-1, 16):
            self.assertCountEqual([*epoch, *test], range(20))
        self.assertNotEqual(rows[:16].tolist(), rows[16:32].tolist())

    def test_an_absurd_batch_is_refused(self):
        for recipe in (recipes.classifier, recipes.language_model):
            for size in (10**6, 10**30):
                with self.assertRaisesRegex(ValueError, "Lower --batch_size"):
                    recipe(batch_size=size)

    def test_order_depends_on_seed_and_step_alone(self):
        first, again, other = (recipes.classifier(seed=seed) for seed in (1, 1, 2))
        expected = [first.train_batch(step) for step in range(30)][-1]["x"]
        np.testing.assert_array_equal(again.train_batch(29)["x"], expected)
        self.assertFalse(np.array_equal(other.train_batch(29)["x"], expected))
        self.assertEqual(first.data_digest, other.data_digest)

    @parameterized.named_parameters(
        ("bytes", X.astype(np.uint8), Y.astype(np.uint8)),
        ("floats", X.astype(np.float16), Y.astype(np.float64)),
        ("big_endian", X.astype(">f8"), Y.astype(">i2")),
        ("fortran", np.asfortranarray(X), Y),
        ("label_column", X, Y[:, None]),
        ("years", X, Y + 2020),
        ("negative", X, Y - 1),
        ("strings", X, np.array(list("abcd"))[Y]),
        ("byte_strings", X, np.array(list("abcd"), "S")[Y]),
        ("one_hot", X, np.eye(4)[Y]),
    )
    def test_forms_of_the_same_data(self, x, y):
        plain = recipes.classifier(self.file(npz(x=X, y=Y)))
        self.assertEqual(
            recipes.classifier(self.file(npz(X=x, y=y))).data_digest, plain.data_digest
        )

    @parameterized.parameters(((),), ((5,),), ((4, 4, 3),))
    def test_rows_of_any_shape(self, shape):
        x = np.random.default_rng(0).normal(size=(20, *shape))
        recipe = recipes.classifier(
            self.file(npz(x_train=x, y_train=Y, x_test=x[:2], y_test=[0, 5]))
        )
        (batch,) = recipe.test_batches
        np.testing.assert_array_equal(batch["x"], x[:2].astype(np.float32))
        recipe.model.eval()
        self.assertEqual(jax.eval_shape(lambda x: recipe.model(x), batch["x"]).shape, (2, 6))

    @parameterized.named_parameters(
        ("empty", b"", "no rows"),
        ("csv", b"a,b\n1,2\n", "not an .npz file.*--label=COLUMN.*'a', 'b'"),
        ("npy", npy(X), "binary, not text"),
        ("cut_short", npz(x=X, y=Y)[:300], "cut short"),
        ("flipped", npz(x=X, y=Y).replace(b"\x2a\0\0\0", b"\x2b\0\0\0"), "x is damaged"),
        ("names", npz(images=X, y=Y), r"has the arrays \['images', 'y'\] and lacks \['x'\]"),
        ("no_test", npz(x_train=X, y_train=Y), r"lacks \['x_test', 'y_test'\]"),
        ("objects", npz(x=X.astype(object), y=Y), "x is damaged, or holds Python objects"),
        ("text", npz(x=X.astype(str), y=Y), "x has dtype <U"),
        ("no_rows", npz(x=X[:0], y=Y[:0]), r"x has shape \(0, 3\)"),
        ("nan", npz(x=np.where(X == 22, np.nan, X), y=Y), "row 7 of x has a NaN"),
        ("huge", npz(x=np.where(X == 3, 1e300, X), y=Y), "row 1 of x .* too large"),
        ("lengths", npz(x=X, y=Y[1:]), r"y has shape \(19,\), but x has 20 rows"),
        ("complex_labels", npz(x=X, y=Y + 0j), "y has dtype complex"),
        ("fractions", npz(x=X, y=Y / 2), "row 1 of y is 0.5"),
        ("identifiers", npz(x=np.ones(60), y=X.ravel() << 40), "60 rows have 60 different labels"),
        ("multi_label", npz(x=X, y=np.ones((20, 2))), "not one-hot"),
        ("one_class", npz(x=X, y=0 * Y), "fewer than two classes"),
        ("widths", npz(x_train=X, y_train=Y, x_test=X[:, 1:], y_test=Y), r"x_test \(2,\)"),
    )
    def test_a_malformed_file_is_explained(self, content, message):
        path = self.file(content)
        with self.assertRaisesRegex(ValueError, f"Cannot train on {re.escape(path)}: .*{message}"):
            recipes.classifier(path)


NAMES = ("ant", "bee, wild", "cat", "dög")
ROWS = [[*map(str, x), f'"{NAMES[y]}"'] for x, y in zip(X, Y, strict=True)]


def table(header="a,b,c,kind", rows=ROWS, separator=","):
    return "\n".join([header, *map(separator.join, rows), ""])


def labelled(labels):
    return table(rows=[[*row[:3], str(y)] for row, y in zip(ROWS, labels, strict=True)])


class TableTest(RecipeTest):
    def read(self, content, **options):
        path = self.file(content.encode() if isinstance(content, str) else content)
        return recipes.classifier(path, **{"label": "kind"} | options)

    @parameterized.named_parameters(
        ("plain", table(), ()),
        ("xz", lzma.compress(table().encode()), ()),
        ("title_and_letter_case", "Kind\nCounted in 2020, by hand\n" + table("a,b,c, KIND"), ()),
        ("german", table("a;b;c;kind", [[f"{r[0]},0", *r[1:]] for r in ROWS], ";"), ()),
        ("label_first", table("kind\ta\tb\tc", [[r[3], *r[:3]] for r in ROWS], "\t"), ()),
        ("index", table(",a,b,c,kind", [["x", *r] for r in ROWS]), ()),
        ("id", table("Id,a,b,c,kind", [[str(i), *r] for i, r in enumerate(ROWS)]), ()),
        ("notes", table("a,b,c,kind,note", [[*r, '"two\nlines"'] for r in ROWS]), ["note"]),
    )
    def test_gives_the_data_of_the_same_arrays(self, content, ignore):
        recipe, arrays = self.read(content, ignore=ignore), self.read(npz(x=X, y=Y), label=None)
        self.assertEqual(recipe.data_digest, arrays.data_digest)
        self.assertEqual((recipe.classes, recipe.columns), (NAMES, ("a", "b", "c")))

    @parameterized.parameters(
        ([2022, 2020, 2021, "2020.0"], (2020, 2021, 2022)),
        ([10, 9, -1, 9], (-1, 9, 10)),
        (["A+", "A-", "A", "<=A"], ("<=A", "A", "A+", "A-")),
        (["*", "***", "<s>", "</s>"], ("*", "***", "</s>", "<s>")),
        (["010", "0010", "9", "20"], ("9", "0010", "010", "20")),
        (["a", "A", "none", 1], ("1", "A", "a", "none")),
    )
    def test_classes_are_the_sorted_labels(self, labels, classes):
        self.assertEqual(self.read(labelled(labels * 5)).classes, classes)

    @parameterized.parameters(
        (table("a,b,c,sort"), "no column 'kind'. Its header is 'a', 'b', 'c', 'sort'"),
        (table("kind,b,c,kind"), "2 columns named 'kind'"),
        (table() + "1,inf,3,ant\n", "line 22, column 'b': inf is too large"),
        (table() + "1,1e39,3,ant\n", "line 22, column 'b': 1e.39 does not fit"),
        (table() + table(), "line 22, column 'kind': .* a second header"),
        (table() + "1,red,3,ant\n", "line 22, column 'b': 'red' is not a number.*--ignore"),
        (table() + "1,2,3,\n", "line 22, column 'kind': the label is missing"),
        (table() + "1,2,3,Ant\n", "line 22, column 'kind': 'Ant' differs from 'ant' in line 2"),
        (
            table() + "1,2,3,ant.\n",
            "line 22, column 'kind': 'ant.' differs from 'ant' .* punctuation",
        ),
        (table() + "1,2,3,\uff41nt\n", "line 22, .* differs from 'ant'"),
        (table() + "1,2,3,**ant**\n", "line 22, .* differs from 'ant'"),
        (table("a,b,c,kind\n,cm,cm,"), ".*\\nline 2, column 'b': .* row of units"),
        (table() + "1,2,3,Total\n", "line 22, .*'Total' looks like a footer"),
        (table() + "1,2,ant\n", "line 22: the header in line 1 is 4 wide, .* is 3: '1,2,ant'"),
        (labelled(Y / 2), "the column 'kind' holds 0.5, which is no class"),
        (npz(x=X, y=Y), "it is a .zip file"),
    )
    def test_a_malformed_table_is_explained(self, content, message):
        with self.assertRaisesRegex(ValueError, f"Cannot train on .*{message}"):
            self.read(content)


class LanguageModelTest(RecipeTest):
    @parameterized.parameters(
        gzip.compress, bz2.compress, lzma.compress, lambda text: text.decode().encode("utf-16")
    )
    def test_a_packed_text_is_the_text(self, pack):
        text = "Très long. ".encode() * 30
        digest = recipes.language_model(self.file(pack(text))).data_digest
        self.assertEqual(digest, hashlib.sha256(text).hexdigest())

    @parameterized.parameters(
        (gzip.compress(tarfile.TarInfo("a.txt").tobuf()), "a .tar file"),
        (npy(X), "binary"),
        (b"PK\x03\x04" * 99, "a .zip file"),
        (b"%PDF-1.7\x01" * 99, "a .pdf file"),
    )
    def test_another_format_is_named(self, content, name):
        with self.assertRaisesRegex(ValueError, f"Cannot train on .*: it is {name}"):
            recipes.language_model(self.file(content))

    def test_windows_predict_the_next_byte_and_avoid_the_test_bytes(self):
        recipe = recipes.language_model(self.file(bytes(range(256))), batch_size=64)
        batches = [recipe.train_batch(step) for step in range(50)]
        x, y = joined(batches, "x"), joined(batches, "y")
        np.testing.assert_array_equal(y, x[:, :1] + np.arange(1, 65))
        self.assertEqual((x.min(), y.max()), (0, 190))
        np.testing.assert_array_equal(joined(recipe.test_batches, "y"), [np.arange(192, 256)])
        np.testing.assert_array_equal(recipe.train_batch(7)["x"], batches[7]["x"])

    def test_a_position_sees_nothing_later(self):
        recipe = recipes.language_model()
        x = recipe.train_batch(0)["x"][[0, 0]]
        x[1, 40:] ^= 1
        first, second = jax.jit(lambda model, x: model(x))(recipe.model, x)
        np.testing.assert_allclose(first[:40], second[:40], atol=1e-5)
        self.assertGreater(np.abs(first[40] - second[40]).max(), 0.01)

    def test_a_sample_follows_the_logits_and_cannot_command_the_terminal(self):
        recipe = recipes.language_model(self.file(b"a" * 130))
        successor = np.zeros(256, int)
        successor[list(b"a\x1b\xc3\xa9")] = list(b"\x1b\xc3\xa9a")
        text = recipe.sample(lambda tokens: 100 * np.eye(256)[successor[tokens]])
        self.assertEqual(text, "\N{REPLACEMENT CHARACTER}éa" * 75)

    def test_a_short_file_is_explained(self):
        with self.assertRaisesRegex(ValueError, "has 129 bytes.*at least 130"):
            recipes.language_model(self.file(b"a" * 129))
