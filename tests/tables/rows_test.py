"""Random tables, written by `csv`, come back whole wherever the reader's blocks end."""

import csv
import io
from unittest import mock

import numpy as np
from absl.testing import absltest

from jaxdist import tables
from jaxdist.tables import _files

WORDS = ["plain", "two words", "a,b", "a;b", 'say "so"', "two\nlines", "é", "1.5", "# 1"]


def read(content):
    blocks = tables.read_rows(tables.find_layout(content), np.float32)
    return [row for rows in blocks for row in rows.values.tolist()]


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
                mock.patch.object(_files, "_BLOCK_BYTES", int(random.integers(40, 400))),
            ):
                table = tables.find_layout(text.getvalue().encode(), True, ["word"])
                cells = np.concatenate([rows.values for rows in tables.read_cells(table)])
                self.assertEqual(cells[:, column].tolist(), [WORDS[code] for code in codes])
                others = np.delete(np.arange(width + 1), column)
                found = [rows.values for rows in tables.read_rows(table, np.float64, others)]
                np.testing.assert_array_equal(np.concatenate(found), numbers)

    def test_fractions_are_not_taken_for_whole_numbers(self):
        self.assertEqual(read(b"1.5,2.25\n3.5,4.75\n"), [[1.5, 2.25], [3.5, 4.75]])

    def test_typographic_and_wide_signs(self):
        self.assertEqual(read("\u22121.5,\uff0d\uff12\uff0e\uff15\n".encode()), [[-1.5, -2.5]])

    def test_later_rows_may_be_of_another_kind_than_the_first(self):
        for row, expected in (("1.5,FALSE", [1.5, 0]), ("-3,0.5", [-3, 0.5]), ("1e2,2", [100, 2])):
            self.assertEqual(read(f"7,True\n{row}\n".encode()), [[7, 1], expected])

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
    def folder(self, text):
        folder = self.create_tempdir()
        folder.create_file("table.json", text)
        return folder

    def test_format_1_opens(self):
        folder = self.folder(
            '{"format": 1, "columns": {"x": ["b", "a"]}, "classes": ["no", "yes"]}'
        )
        self.assertEqual(tables.read_columns(folder), {"x": ["b", "a"]})
        self.assertEqual(tables.read_classes(folder), ["no", "yes"])

    def test_format_2_opens(self):
        folder = self.folder("""{"format": 2, "classes": [3, 7], "columns": {"x": [
            {"name": "t", "categories": [], "offset": 1e9, "fill": 1000000002.0,
             "marks_missing": true},
            {"name": "c", "categories": ["a", "b"], "offset": 0.0, "fill": 0.0,
             "marks_missing": false}]}}""")
        table, columns = (
            tables.find_layout(b"t,c\n1000000001,b\n,a\n", True),
            tables.read_columns(folder),
        )
        (rows,) = tables.read_rows(table, np.float32, np.arange(2), columns["x"])
        self.assertEqual(rows.values.tolist(), [[1, 0, 0, 1], [2, 1, 1, 0]])
        self.assertEqual(tables.read_classes(folder), [3, 7])

    def test_another_file_is_explained(self):
        for text, message in (
            ('{"format": 3}', "Upgrade"),
            ("[" * 100_000, "is damaged"),
            (
                '{"format": 2, "classes": [], "columns": {"x": [{"name": "a", "fill": []}]}}',
                "damaged",
            ),
        ):
            with self.assertRaisesRegex(ValueError, f"table.json.*{message}"):
                tables.read_columns(self.folder(text))


if __name__ == "__main__":
    absltest.main()
