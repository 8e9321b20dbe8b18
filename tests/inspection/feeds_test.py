import gzip
import io
import pathlib
from unittest import mock

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jaxdist import InputSpec, Program, inspection, tables
from jaxdist.inspection import read_feed

PAIRS = InputSpec([None, 2], name="x")
SINGLES = InputSpec([None, 1], name="x")
TRIPLES = InputSpec([None, 3], name="x")
IDS = InputSpec([None, None], "int32", name="ids")
CLEAN = np.array([[1.5, 2], [-3, 40]], np.float32)


def npz(*arrays, **named):
    np.savez_compressed(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


def npy_header(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    return stream.getvalue()


class FeedsTest(parameterized.TestCase):
    def read(self, content, spec=PAIRS, **options):
        return read_feed(self.file(content), spec, **options)

    def file(self, content):
        path = pathlib.Path(self.create_tempdir()) / "feed.txt"
        if isinstance(content, np.ndarray):
            with path.open("wb") as file:
                np.save(file, content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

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
        ("names_with_digits", "1x1,1x2\n1.5,2\n-3,4e1\n"),
        ("names_after_digits", "1stFlrSF,2ndFlrSF\n1.5,2\n-3,4e1\n"),
        ("header_like_a_magic_number", "BMI,age\n1.5,2\n-3,4e1\n"),
        ("space_after_quotes", '"a" , "b" \n"1.5" ,2\n-3,4e1\n'),
        ("old_mac_line_ends", "a,b\r1.5,2\r-3,4e1\r"),
        ("title_alone", "My measurements\n\n1.5 2\n-3 4e1\n"),
        ("two_samples_on_a_line", "1.5 2 -3 4e1\n"),
        ("title_and_header", "Results 2024\na,b\n1.5,2\n-3,4e1\n"),
        ("comments", "# Made by hand, at 9\n# a b\n1.5 2\n# 1 2\n-3 4e1\n"),
        ("decimal_commas", "a;b\n1,5;2\n-3;40,000\n"),
        ("decimal_commas_in_quotes", '"1,5",2\n-3,"40,0"\n'),
        ("excel_separator_line", "sep=:\r\n1.5:2\r\n-3:4e1\r\n"),
        ("utf_16", "a\tb\r\n1.5\t2\r\n\u22123\t40\r\n".encode("utf-16")),
        ("index_of_pandas", ",0,1\n7,1.5,2\n3,-3,4e1\n"),
        ("index_of_r", '"","a","b"\n"one",1.5,2\n"two",-3,4e1\n'),
        ("gzip", gzip.compress(b"1.5,2\n-3,4e1\n")),
        ("npz", npz(y=[0], x=CLEAN)),
        ("npz_of_one", npz(CLEAN)),
        ("npy", np.array([[1.5, 2], [-3, 40]])),
        ("big_endian_npy", np.array([[1.5, 2], [-3, 40]], ">f4")),
    )
    def test_gives_the_clean_result(self, content):
        np.testing.assert_array_equal(self.read(content), CLEAN, strict=True)

    @parameterized.named_parameters(
        ("ragged", "1 2\n\n3 4 5\n", PAIRS, "line 3: it has 3 numbers.*takes 2"),
        ("word", "1 2\n3 four\n", PAIRS, "line 2, column 2: 'four' is not a number"),
        ("hole", "1,2\n,4\n", PAIRS, "line 2, column 1: the cell is empty"),
        ("hole_at_the_end", "a,b\n1,2\n3,\n", PAIRS, "line 3, column 'b': the cell is empty"),
        ("hole_among_samples", "1,2,3\n4,5,\n", SINGLES, "line 2, column 3: the cell is empty"),
        ("hole_in_the_first", "1.5,2,\n4,5,6\n", SINGLES, "line 1: its last cell is empty"),
        ("hole_of_pandas", 'price\n9.5\n""\n7.5\n', SINGLES, "line 3.*the cell is empty"),
        ("hole_of_excel", "price\n9.5\n\n7.5\n", SINGLES, "line 3.*may be an empty cell"),
        ("typo_in_first_line", "l.5 2\n3 4\n", PAIRS, "line 1, column 1: 'l.5' is not a number"),
        ("missing_first_value", "NA\n3\n", SINGLES, "line 1.*'NA' marks a missing value"),
        ("error_as_first_value", "#DIV/0!\n3\n", SINGLES, "line 1.*is not a number"),
        ("word_under_the_header", "price\nfree\n3\n", SINGLES, "line 2: 'free' is not a number"),
        ("units", "a,b\nkg,m\n1,2\n", PAIRS, "line 2.*one header row"),
        ("title_with_a_number", "Run 7\n1 2\n", PAIRS, "line 1.*title"),
        ("wide_header", "id,price\n1,9.5\n2,7.5\n", SINGLES, "line 1.*2 columns.*takes 1"),
        ("wide_comment", "# id price\n1 9.5\n2 7.5\n", SINGLES, "line 1.*2 columns.*takes 1"),
        ("shuffled_numbers", "x1,x0\n1,2\n", PAIRS, "line 1.*numbered, but out of order"),
        (
            "wide_row",
            "a,b\n1,2\n3,4,5,6\n",
            PAIRS,
            "line 3: the header .* 2 wide, but this row is 4",
        ),
        ("decimal_commas_and_spaces", "1,5 2,5\n", PAIRS, "line 1.*decimal comma"),
        ("decimal_commas_in_one_column", "2\n1,5\n", SINGLES, "line 2.*one number or several"),
        ("decimal_commas_under_a_name", "a\n1,5\n", PAIRS, "line 1.*1 column"),
        ("both_decimal_marks", "1,5;1.250\n", PAIRS, "line 1.*file has decimal commas"),
        ("thousands", "1,250\n7\n", InputSpec([None], "int32"), "line 1.*one number or several"),
        ("thousands_in_a_cell", "1,250;7\n", PAIRS, "line 1.*thousands separator"),
        ("thousands_by_a_point", "1.250;7\n", PAIRS, "line 1.*thousands separator"),
        ("thousands_by_a_space", "1\xa0250\n", SINGLES, "line 1.*thousands separator"),
        ("numbered_columns", "0,1,2\n17,4,9\n", IDS, "line 1.*--header or --noheader"),
        ("numbered_column", "0\n9.5\n7.5\n", SINGLES, "line 1.*--header or --noheader"),
        ("overflow", "1 1e50\n", PAIRS, r"line 1, column 2: 1e\+50 does not fit in float32"),
        ("overflow_of_all", "1 1e999\n", PAIRS, "line 1, column 2: 1e999 is too large"),
        ("fraction", "1 2.5\n", IDS, "line 1, column 2: 2.5 does not fit in int32"),
        ("fraction_of_64_bits", "2.5", InputSpec([1], "int64"), "2.5 does not fit in int64"),
        ("large", "1\n2147483648\n", IDS, "line 2, column 1: 2147483648 does not fit in int32"),
        ("larger", str(2**63), InputSpec([1], "int64"), f"{2**63} does not fit in int64"),
        ("lengths", "1 2\n3 4 5\n", IDS, "line 2: it has 3 numbers, but line 1 has 2"),
        ("too_many_rows", "1 2\n3 4\n", InputSpec([1, 2]), "axis 0 has size 2, not 1"),
        ("empty", "a,b\n", PAIRS, "no rows of numbers"),
        ("latin_1", "caf\xe9,b\n1,2\n".encode("latin-1"), PAIRS, "not UTF-8"),
        ("json", "[" * 100_000, PAIRS, "it is JSON"),
        ("open_quote", '1,2\n"3,4\n' + "5,6\n" * 50_000, PAIRS, "line 2"),
        ("parquet", b"PAR1\x15\x04\x15\0\0", PAIRS, "it is binary, not text"),
        ("database", b"SQLite format 3\0", PAIRS, "a .sqlite file, not text"),
        ("nul", "1,2\n3,\x004\n", PAIRS, "line 2: it has a NUL"),
        ("stray_quotes", '1,"2\n3,4\n5,"6\n', PAIRS, "line 1: a quote is not closed"),
        ("years", "2019,2021\n15,25\n", PAIRS, "line 1.*--header or --noheader"),
        ("one_year", "2019\n1.5\n", SINGLES, "line 1.*--header or --noheader"),
        ("wavelengths", "400,410,420\n1.5,2,3\n", TRIPLES, "line 1.*--header or --noheader"),
        ("quoted_numbers", '"1","2"\n15,25\n', PAIRS, "line 1.*--header or --noheader"),
        ("name_among_years", "mean,2019\n1,2\n", PAIRS, "line 1.*pass --header"),
        ("unit_in_first_value", "12kg\n3\n", SINGLES, "line 1.*'12kg' is not a number"),
        ("underscore", "1,2\n3,4_0\n", PAIRS, "line 2, column 2: '4_0' is not a number"),
        ("cut_gzip", gzip.compress(b"1,2\n" * 99)[:-9], PAIRS, "cut short"),
        ("cut_npz", npz(x=CLEAN)[:-30], PAIRS, "cut short"),
        ("npz_of_others", npz(a=CLEAN, b=CLEAN), PAIRS, r"'b'\], but none for the input 'x'"),
        ("npy_that_lies", npy_header((2**50, 2)), PAIRS, "more than memory holds"),
        ("npy_fraction", CLEAN, IDS, "holds 1.5, which does not fit in int32"),
        ("two_dynamic_axes", "1 2\n", InputSpec([None] * 3), "Use a .npy file"),
        ("npy_shape", np.ones((2, 3)), PAIRS, r"Input 'x' must be float32\[batch,2\]"),
        ("pickle", np.array([None]), PAIRS, "Object arrays"),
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
        ("2019,2020\n2018,2021", PAIRS, [[2019, 2020], [2018, 2021]]),
        ("0 1 2", IDS, [[0, 1, 2]]),
        ("unit price\r\r\n1\r\r\n2\r\r\n", SINGLES, [[1], [2]]),
        (np.array([[0, 255]], np.uint8), PAIRS, [[0, 255]]),
        (np.array([1.0, 2.0]), PAIRS, [[1, 2]]),
        (np.array([1.0, 2.0]), SINGLES, [[1], [2]]),
        (CLEAN.astype(jnp.bfloat16), InputSpec([None, 2], "bfloat16"), CLEAN.tolist()),
        ("inf -inf", PAIRS, [[np.inf, -np.inf]]),
    )
    def test_other_types(self, content, spec, expected):
        self.assertEqual(self.read(content, spec).tolist(), expected)

    @parameterized.parameters((True, [[17, 4]]), (False, [[0, 1], [17, 4]]))
    def test_header_settles_a_row_of_column_numbers(self, header, expected):
        self.assertEqual(self.read("0,1\n17,4\n", IDS, header=header).tolist(), expected)

    @parameterized.parameters(bytes, gzip.compress, lambda content: npz(x=list(content)))
    def test_a_feed_past_the_limit_is_refused(self, pack):
        with (
            mock.patch.object(tables, "MAX_BYTES", 999),
            mock.patch("jaxdist.tables._files.MAX_BYTES", 999),
            self.assertRaisesRegex(ValueError, "holds more than"),
        ):
            self.read(pack(b"1,2\n" * 250))

    @parameterized.parameters(bytes, gzip.compress)
    def test_a_line_past_the_limit_is_refused_but_no_array(self, pack):
        with mock.patch("jaxdist.tables._files._MAX_LINE_MEBIBYTES", 1):
            with self.assertRaisesRegex(ValueError, "no line break in 1 MiB"):
                self.read(pack(bytes(3 << 20)))
            array = self.read(pack(npy_header((1 << 19, 2)) + bytes(4 << 20)))
            self.assertEqual(array.shape, (1 << 19, 2))

    @parameterized.parameters(bytes, gzip.compress)
    def test_a_file_that_is_measured_first_is_read_whole(self, pack):
        content = np.random.default_rng(0).bytes(5 << 19)
        with mock.patch("jaxdist.tables._files._KEPT_MEBIBYTES", 1):
            self.assertEqual(tables.read_bytes(self.file(pack(content))), content)

    def test_the_suffix_decides_nothing(self):
        path = self.file("1.5,2\n-3,40\n")
        np.testing.assert_array_equal(read_feed(path.rename(f"{path}.gz"), PAIRS), CLEAN)

    @parameterized.parameters((" ", "."), (",", "."), (";", ","))
    def test_very_long_lines(self, separator, mark):
        values = np.random.default_rng(0).normal(size=(2, 60_000))
        text = "\n".join(
            separator.join(map(str, row)).replace(".", mark) for row in values.tolist()
        )
        found = self.read(text, InputSpec([None, None]))
        np.testing.assert_array_equal(found, values.astype(np.float32))

    def test_known_columns_are_found_by_name(self):
        for content in ("b,id,a\n2,x,1.5\n40,y,-3\n", "1.5,2\n-3,40\n", ",0,1\n0,1.5,2\n1,-3,40\n"):
            np.testing.assert_array_equal(self.read(content, columns=["a", "b"]), CLEAN)
        with self.assertRaisesRegex(ValueError, "no column 'b'. Its header is 'a', 'c'"):
            self.read("a,c\n1,2\n", columns=["a", "b"])

    def test_feeds_meet_their_inputs_by_name(self):
        program = Program.trace(lambda price, count: price - count, *[InputSpec([None])] * 2)
        price, count = self.file("Price\n10\n"), self.file("count_0\n1\n")
        for feeds in (
            [price, count],
            self.file(npz(count=[1], label=[0], price=[10])),
            [self.file(npz([10], [1]))],
        ):
            self.assertEqual(inspection.run(program, feeds).outputs["output"].tolist(), [9])
        for feeds, message in (
            ([count, price], "names the input 'count', but it is fed to 'price'"),
            ([self.file(npz(count=[1])), count], "none for the input 'price'"),
            (self.file(npz(price=[1])), "none for the input 'count'"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                inspection.run(program, feeds)

    def test_outputs_are_saved_so_that_numpy_alone_reads_them(self):
        outputs = {"file": CLEAN.astype(jnp.bfloat16), "a/b": np.array([-3], jnp.int4)}
        path = pathlib.Path(self.create_tempdir(), "new", "out.npz")
        inspection.RunResult(outputs, None).save(path)
        with np.load(path) as saved:
            found = {name: array.tolist() for name, array in saved.items()}
        self.assertEqual(found, {"file": CLEAN.tolist(), "a/b": [-3]})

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
