"""What the classifier makes of each kind of column, and that a feed is read in the same way."""

import csv
import io
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

from jaxdist import InputSpec, inspection, recipes
from jaxdist.recipes._labelled_table import read_labelled_table

COUNT = range(40)
GAPS = ["", "NA", "n/a", "?", "NaN", "null"]


class ColumnsTest(parameterized.TestCase):
    def file(self, columns, separator=","):
        writer = csv.writer(text := io.StringIO(), delimiter=separator)
        writer.writerows([list(columns), *zip(*columns.values(), strict=True)])
        return self.create_tempfile(content=text.getvalue().encode(), mode="wb").full_path

    def recipe(self, columns, **options):
        others = {"a": [i % 5 / 2 for i in COUNT], "y": ["ab"[i >= 20] for i in COUNT]}
        return recipes.classifier(self.file(columns | others), label="y", **options)

    def feed(self, path, columns):
        spec = InputSpec([None, sum(column.width for column in columns)])
        return inspection.read_feed(path, spec, columns=columns)

    def test_random_tables_give_the_input_that_numpy_does(self):
        random = np.random.default_rng(0)
        self.enter_context(mock.patch("jaxdist.tables._files._BLOCK_BYTES", 300))
        for _ in range(40):
            count, table, expected = random.integers(30, 60), {}, []
            for name in "abcd"[: random.integers(1, 5)]:
                gaps = random.random(count) < random.choice([0, 0.2])
                if random.random() < 0.5:
                    cells = random.choice(["None", "New York", "a,b;c", 'é "x"', "3+"], count)
                    expected += [(cells == value) & ~gaps for value in sorted(set(cells[~gaps]))]
                else:
                    cells = random.normal(size=count)
                    expected.append(np.where(gaps, np.median(cells[~gaps]), cells))
                expected += [gaps] if gaps.any() else []
                table[name] = np.where(gaps, random.choice(GAPS), cells.astype(str))
            table["y"] = random.choice(["yes", "no"], count)
            path = self.file(table, random.choice(list(",;\t|")))
            x, labels, columns, _ = read_labelled_table(path, "y", (), ())
            np.testing.assert_array_equal(x, np.transpose(expected).astype(np.float32))
            self.assertEqual(labels.tolist(), table["y"].tolist())
            np.testing.assert_array_equal(
                self.feed(self.file(dict(reversed(table.items()))), columns), x
            )

    @parameterized.parameters(
        *((name, COUNT, "an identifier") for name in ("Id", "PassengerId", "rownames", "userid")),
        ("sample_id", [i * i for i in COUNT], "an identifier"),
        ("paid", [i * i for i in COUNT], "numbers"),
        ("shop_id", [i % 4 for i in COUNT], "numbers"),
        ("name", [f"Person {i}" for i in COUNT], "text with 40 different values"),
        ("ticket", [f"PC {i}" if i % 3 else i for i in COUNT], "text with 40 different values"),
        ("day", [f"1.2.{1980 + i}" for i in COUNT], "text with 40 different values"),
        ("note", [""] * 40, "it is empty"),
        ("children", ["0", "1", "2", "3+"] * 10, "categories (4), ['0', '1', '2', '3+']"),
        ("class", ["1st", "2nd"] * 20, "categories (2), ['1st', '2nd']"),
        ("alone", ["True", "False", "", "TRUE"] * 10, "10 missing, filled with 1 and marked"),
    )
    def test_says_what_it_did(self, name, cells, treatment):
        recipe = self.recipe({name: cells})
        self.assertEndsWith(dict(recipe.treatment)[name], treatment)
        self.assertIn(treatment, recipe.description)
        self.assertEqual(name in recipe.columns, "left out" not in recipe.description)

    def test_keep_takes_an_identifier(self):
        self.assertEqual(self.recipe({"id": COUNT}, keep=["ID"]).columns, ("id", "a"))

    @parameterized.parameters((1_700_000_000, 7), (1_700_000_000_000, 1), (47.5, 1e-7))
    def test_large_values_with_small_differences_stay_apart(self, start, step):
        times = {"time": [start + step * i for i in COUNT]}
        recipe = self.recipe(times, batch_size=32)
        self.assertLen(np.unique(recipe.train_batch(0)["x"][:, 0]), 32)
        fed = self.feed(self.file(times), recipe.encoding[:1])
        np.testing.assert_allclose(np.diff(fed[:, 0]), step, rtol=1e-4)

    def test_one_error_lists_every_column_that_cannot_be_used(self):
        columns = {
            "unit price": [f"${i},000" for i in COUNT],
            "typo": [i if i != 7 else "l.5" for i in COUNT],
            "weight": [f"{i % 9}.5 kg" for i in COUNT],
            "sex": ["male", "female", "Male", "male"] * 10,
            "serial": [10**18 + i for i in COUNT],
        }
        with self.assertRaises(ValueError) as caught:
            self.recipe(columns)
        expected = ["2, .*'unit price'", "9, .*'l.5'", "0.5 kg", "4, .*'Male'", "'serial': float32"]
        for line, pattern in zip(str(caught.exception).splitlines(), expected, strict=True):
            self.assertRegex(line, pattern)
        self.assertIn("pass '--ignore=unit price' --ignore=typo", str(caught.exception))
        self.assertEqual(self.recipe(columns, ignore=list(columns)).columns, ("a",))

    def test_a_feed_with_what_training_did_not_have(self):
        columns = self.recipe({"port": ["Cork", "New York"] * 20}).encoding

        def feed(text):
            return self.feed(self.create_tempfile(content=text), columns).tolist()

        self.assertEqual(feed("A;Port\n0,5; new york\n"), [[0, 1, 0.5]])
        self.assertEqual(feed("Cork,2\nNew York,3\n"), [[1, 0, 2], [0, 1, 3]])
        with self.assertWarnsRegex(UserWarning, "'a' has gaps"):
            self.assertEqual(feed("port,a\nCork,\n"), [[1, 0, 1]])
        with self.assertRaisesRegex(ValueError, "line 3, column 'port': .*'Cork'.*not 'Oslo'"):
            feed("port,a\nCork,1\nOslo,2\n")
        with self.assertRaisesRegex(ValueError, "line 3: 'Total' looks like a footer"):
            feed("id,port,a\n1,Cork,1\nTotal,,1\n")


if __name__ == "__main__":
    absltest.main()
