"""Random tables, written by `csv`, come back whole wherever the reader's blocks end."""

import csv
import io
from unittest import mock

import numpy as np
from absl.testing import absltest

from jaxdist import tables
from jaxdist.tables import _rows

WORDS = ["plain", "two words", "a,b", "a;b", 'say "so"', "two\nlines", "é", "1.5", "# 1"]


class RowsTest(absltest.TestCase):
    def test_any_dialect_and_block_size(self):
        random = np.random.default_rng(0)
        for _ in range(300):
            count, width = random.integers(1, 30), random.integers(1, 5)
            numbers = random.normal(size=(count, width)) * 10.0 ** random.integers(-8, 8)
            codes, column = random.integers(len(WORDS), size=count), random.integers(width + 1)
            separator, mark = random.choice(list(",;\t|")), random.choice(list(".,"))
            writer = csv.writer(
                text := io.StringIO(),
                delimiter=separator,
                lineterminator=random.choice(["\n", "\r\n"]),
                quoting=int(random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
            )
            writer.writerow(np.insert(np.array(["x"] * width, object), column, "word"))
            for row, code in zip(numbers.tolist(), codes, strict=True):
                cells = [str(number).replace(".", mark) for number in row]
                writer.writerow([*cells[:column], WORDS[code], *cells[column:]])
                writer.writerows([[]] * int(random.random() < 0.1))

            with (
                self.subTest(text.getvalue()),
                mock.patch.object(_rows, "_BLOCK_CHARACTERS", int(random.integers(1, 400))),
            ):
                layout = tables.find_layout(text.getvalue().encode(), header=True, naming="word")
                blocks = tables.read_rows(layout, np.float64, {int(column): WORDS.index})
                found = np.concatenate([rows.values for rows in blocks])
                np.testing.assert_array_equal(found, np.insert(numbers, column, codes, axis=1))

    def test_typographic_and_wide_signs(self):
        layout = tables.find_layout("\u22121.5,\uff0d\uff12\uff0e\uff15\n".encode())
        (rows,) = tables.read_rows(layout, np.float32)
        self.assertEqual(rows.values.tolist(), [[-1.5, -2.5]])

    def test_later_rows_may_be_of_another_kind_than_the_first(self):
        for row, expected in (("1.5,FALSE", [1.5, 0]), ("-3,0.5", [-3, 0.5]), ("1e2,2", [100, 2])):
            layout = tables.find_layout(f"7,True\n{row}\n".encode())
            (rows,) = tables.read_rows(layout, np.float32)
            self.assertEqual(rows.values.tolist(), [[7, 1], expected])

    def test_no_letter_passes_for_a_digit(self):
        for dtype in (np.float32, np.int64):
            for letter in "\u01fe\u01ff\u04fe\u0761\u20ac\u5143":
                layout = tables.find_layout(f"1,2\n3,4{letter}\n".encode())
                with self.assertRaisesRegex(ValueError, "line 2, column 2: .* is not a number"):
                    list(tables.read_rows(layout, dtype))

    def test_a_fault_far_down_has_its_line(self):
        layout = tables.find_layout(b"a,b\n\n" + b"1,2\n" * 100_000 + b"1,300\n")
        with self.assertRaisesRegex(
            ValueError, "line 100003, column 'b': 300 does not fit in int8"
        ):
            list(tables.read_rows(layout, np.int8))


class ColumnsTest(absltest.TestCase):
    def read(self, text):
        folder = self.create_tempdir()
        folder.create_file("table.json", text)
        return tables.read_columns(folder)

    def test_format_1_opens(self):
        text = '{"format": 1, "columns": {"x": ["b", "a"]}, "classes": ["no", "yes"]}'
        self.assertEqual(self.read(text), {"x": ["b", "a"]})

    def test_another_file_is_explained(self):
        for text, message in (('{"format": 2}', "Upgrade"), ("[" * 100_000, "is damaged")):
            with self.assertRaisesRegex(ValueError, f"table.json.*{message}"):
                self.read(text)


if __name__ == "__main__":
    absltest.main()
