import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from jaxlc.cli import matrices
from jaxlc.cli.matrices import read_matrix


def read(folder, text):
    (folder / "M.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_matrix(folder / "M.csv")


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n0.001,4",
        "\ufeff1.5,-2\r\n1E-3,4\r\n\r\n,\r\n",
        "sep=;\n1,5;-2\n0,001;4\n",
        '"1,5","-2"\n"0,001","4"\n',
        "1.5\t\N{MINUS SIGN}2\t\n.001\t+4\t\n",
        "# from numpy, by savetxt\n  1.5   -2\n0.001 4\n",
        "The plant; as measured\n\nx1,x2\n1.5, -2\n0.001, 4\n",
        ",0,1\n0,1.5,-2\n1,0.001,4\n",
        ",speed,angle\nspeed,1.5,-2\nangle,0.001,4\n",
    ],
)
def test_a_matrix_as_people_save_it(tmp_path, text):
    np.testing.assert_array_equal(read(tmp_path, text), [[1.5, -2], [0.001, 4]])


@given(
    arrays.arrays(float, st.tuples(st.integers(1, 4), st.integers(1, 4)), elements=st.floats(-1e300, 1e300)),
    st.sampled_from(",;\t "),
)
def test_what_numpy_writes_is_read_back(tmp_path, matrix, delimiter):
    np.savetxt(tmp_path / "M.csv", matrix, delimiter=delimiter)
    np.save(tmp_path / "M.npy", matrix)
    np.testing.assert_array_equal(read_matrix(tmp_path / "M.csv").reshape(matrix.shape), matrix)
    np.testing.assert_array_equal(read_matrix(tmp_path / "M.npy"), matrix)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n3\n", "line 2: a number is missing"),
        ("1,2\n\n3,x\n", "line 3: 'x' is not a number"),
        ("#REF!,2\n3,4\n", "line 1: '#REF!' is not a number"),
        ("n/a\n3\n", "line 1: 'n/a' is not a number"),
        ("1,234;2\n3;4\n", "line 1: '1,234' could mean 1.234 or 1234"),
        ("a,b\n", "holds no numbers"),
        ("1,2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_doubtful_file_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"M.csv.*{message}"):
        read(tmp_path, text)


def test_npy_holds_only_numbers(tmp_path):
    path = tmp_path / "M.npy"
    for array, message in (np.array([{}]), "not an array of numbers"), (np.array([1j]), "real numbers"):
        np.save(path, array)
        with pytest.raises(ValueError, match=message):
            read_matrix(path)
    np.save(path, np.eye(30))
    for data in path.read_bytes()[:500], b"1,2\n3,4\n", b"":
        path.write_bytes(data)
        with pytest.raises(ValueError, match="not an array of numbers"):
            read_matrix(path)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "M.csv").open("wb") as file:
        file.truncate(2 * matrices.MAX_BYTES)
    with pytest.raises(ValueError, match="128 MiB, but the limit is 64"):
        read_matrix(tmp_path / "M.csv")
