import pathlib

import numpy as np
from absl.testing import absltest, parameterized

from jaxdist import InputSpec
from jaxdist.inspection import read_feed

PAIRS = InputSpec([None, 2], name="x")
SINGLES = InputSpec([None, 1], name="x")
IDS = InputSpec([None, None], "int32", name="ids")


class FeedsTest(parameterized.TestCase):
    def read(self, content, spec=PAIRS):
        path = pathlib.Path(self.create_tempdir()) / "feed.txt"
        if isinstance(content, np.ndarray):
            with path.open("wb") as file:
                np.save(file, content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_feed(path, spec)

    @parameterized.named_parameters(
        ("spaces", "1.5 2\n-3 4e1\n"),
        ("aligned", "  1.5    2 \n -3   4e1"),
        ("tabs", "1.5\t2\n-3\t4e1\n"),
        ("commas", "1.5, 2\n-3,4e1,\n"),
        ("semicolons", "1.5;2\n-3;4e1\n"),
        ("quotes", '"a","b"\n"1.5","2"\n"-3","4e1"\n'),
        ("bom_and_crlf", "\ufeff1.5,2\r\n-3,4e1\r\n"),
        ("blank_lines", "\n\n1.5,2\n \n,\n-3,4e1\n\n"),
        ("header", "petal width (cm),x2\n1.5,2\n-3,4e1\n"),
        ("title_alone", "My measurements\n\n1.5 2\n-3 4e1\n"),
        ("two_samples_on_a_line", "1.5 2 -3 4e1\n"),
        ("npy", np.array([[1.5, 2], [-3, 40]])),
        ("big_endian_npy", np.array([[1.5, 2], [-3, 40]], ">f4")),
    )
    def test_gives_the_clean_result(self, content):
        expected = np.array([[1.5, 2], [-3, 40]], np.float32)
        np.testing.assert_array_equal(self.read(content), expected, strict=True)

    @parameterized.named_parameters(
        ("ragged", "1 2\n\n3 4 5\n", PAIRS, "line 3: it has 3 numbers.*takes 2"),
        ("word", "1 2\n3 four\n", PAIRS, "line 2: 'four' is not a number"),
        ("hole", "1,2\n,4\n", PAIRS, "line 2: field 1 is empty"),
        ("typo_in_first_line", "l.5 2\n3 4\n", PAIRS, "line 1: 'l.5' is not a number"),
        ("missing_first_value", "NA\n3\n", SINGLES, "line 1: 'NA' is not a number"),
        ("title_and_header", "Results\na,b\n1,2\n", PAIRS, "line 2.*title or header row"),
        ("title_with_a_number", "Run 7\n1 2\n", PAIRS, "line 1.*title or header row"),
        ("decimal_commas", "1,5;2,5\n", PAIRS, "line 1.*decimal comma"),
        ("decimal_commas_and_spaces", "1,5 2,5\n", PAIRS, "line 1.*decimal comma"),
        ("decimal_commas_in_quotes", '"1,5","2,5"\n', PAIRS, "line 1.*decimal comma"),
        ("decimal_commas_in_one_column", "2\n1,5\n", SINGLES, "line 2.*one number or several"),
        ("thousands", "1,250\n7\n", InputSpec([None], "int32"), "line 1.*one number or several"),
        ("row_index", ",y\n0,0.5\n1,0.5\n", SINGLES, "line 1.*row index"),
        ("numbered_columns", "0,1\n0.5,0.5\n", PAIRS, "line 1.*header of column numbers"),
        ("overflow", "1 1e50\n", PAIRS, "line 1: 1e50 does not fit in float32"),
        ("fraction", "1 2.5\n", IDS, "line 1: 2.5 does not fit in int32"),
        ("large", "1\n2147483648\n", IDS, "line 2: 2147483648 does not fit in int32"),
        ("lengths", "1 2\n3 4 5\n", IDS, "line 2: it has 3 numbers, but line 1 has 2"),
        ("too_many_rows", "1 2\n3 4\n", InputSpec([1, 2]), "axis 0 has size 2, not 1"),
        ("empty", "a,b\n", PAIRS, "no numbers"),
        ("utf_16", "1 2\n".encode("utf-16"), PAIRS, "UTF-8"),
        ("two_dynamic_axes", "1 2\n", InputSpec([None] * 3), "Use a .npy file"),
        ("npy_shape", np.ones((2, 3)), PAIRS, r"Input 'x' must be float32\[batch,2\]"),
        ("pickle", np.array([None]), PAIRS, "objects"),
        ("truncated_npy", b"\x93NUMPY\x01\x00", PAIRS, "EOF"),
    )
    def test_names_the_file_and_the_cause(self, content, spec, message):
        with self.assertRaisesRegex(ValueError, f"feed.txt.*{message}"):
            self.read(content, spec)

    @parameterized.parameters(
        ("9007199254740993 3.000e+00", InputSpec([2], "int64"), [2**53 + 1, 3]),
        ("TRUE\n0\n", InputSpec([None], "bool"), [True, False]),
        ("7", InputSpec([]), 7),
        ("1 2 3\n4 5 6", IDS, [[1, 2, 3], [4, 5, 6]]),
        ("inf -inf", PAIRS, [[np.inf, -np.inf]]),
    )
    def test_other_types(self, content, spec, expected):
        self.assertEqual(self.read(content, spec).tolist(), expected)

    def test_no_number_is_dropped_however_the_lines_are_cut(self):
        generator = np.random.default_rng(0)
        for _ in range(50):
            array = generator.normal(size=generator.integers(1, 5, 3)).astype(np.float32)
            cuts = np.unique(generator.integers(0, len(array), 2))
            separator, end = (
                generator.choice([" ", "\t", ",", ";"]),
                generator.choice(["\n", "\r\n"]),
            )
            text = end.join(separator.join(map(str, rows.flat)) for rows in np.split(array, cuts))
            found = self.read(text, InputSpec([None, *array.shape[1:]]))
            np.testing.assert_array_equal(found, array)


if __name__ == "__main__":
    absltest.main()
