"""The sums that each site computes for a regression: of its predictors, loss and derivatives."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..client_data import ClientData
from ..data.catalog import Indices
from ..regression import find_family
from ..regression.blas import single_threaded
from ..regression.design import all_terms, design_matrix
from ..regression.families import Derivatives, Family, Floats
from . import fixed_point
from .table_rows import TableRows, TableStatistic, table_rows

ROWS_PER_PARAMETER = 3  # What a Hessian must cover. With few rows, it would give them away.
VALUES_PER_BLOCK = 1 << 19


@dataclass(frozen=True)
class RowCounts(TableStatistic):
    """Three counts that the server adds up over the sites for a regression.

    The totals are the number of rows, the number of sites whose rows belong to groups (such as the
    visits of one patient), and the number of sites with fewer than `wanted` rows.
    """

    wanted: int = 0

    def length(self) -> int:
        """Return the length of the vector that each client sends, which has three counts."""
        return 3

    def compute_at(self, client: ClientData) -> Tensor:
        """Return the client's row count, whether it has groups of rows, and whether it is small."""
        rows = table_rows(client, self.part)
        groups = rows.source.groups
        has_groups = groups is not None and bool(groups[rows.indices].any())
        return torch.tensor([len(rows), has_groups, client.is_site and len(rows) < self.wanted])


@dataclass(frozen=True)
class RegressionStatistic(TableStatistic):
    """A sum over the rows of a regression's design matrix."""

    family: str
    sites: list[int]  # The shards that get an intercept each, in the order of their terms.
    kept: NDArray[np.int64]  # The indices of the terms to use, among `all_terms`.

    def compute_at(self, client: ClientData) -> Tensor:
        """Compute this statistic on the requested rows of a client, such as its training rows."""
        with single_threaded():
            return super().compute_at(client)

    def blocks(
        self, rows: TableRows, width: int, *, dense: bool = True
    ) -> Iterator[tuple[Family, Indices, Floats, Floats]]:
        """Yield the matrix of a site's predictors in blocks of rows, to limit the memory in use.

        Each item holds the regression family (such as Poisson), the block's row indices, its
        predictors and its targets. `width` is how many values the caller computes for each row, and
        decides the size of a block. Unless `dense` is set, the predictors may be a sparse matrix.
        """
        family = find_family(self.family, rows.source.schema)
        size = max(VALUES_PER_BLOCK // max(width, 1), 256)
        if not family.adds_over_rows:
            size = max(len(rows), 1)
        key = self.family, self.sites, self.kept.tolist(), size
        if rows.cache.get("design", [None])[0] != key:
            rows.cache["design"] = key, list(self._build_blocks(rows, family, size))
        for block, matrix, outcomes in rows.cache["design"][1]:
            is_ready = isinstance(matrix, np.ndarray) or not dense
            yield family, block, matrix if is_ready else matrix.toarray(), outcomes

    def _build_blocks(
        self, rows: TableRows, family: Family, size: int
    ) -> Iterator[tuple[Indices, Any, Floats]]:
        """Yield the row indices, design matrix and targets of each block of a site's rows.

        Categorical columns make the matrix sparse.
        """
        from scipy.sparse import csr_array

        source = rows.source
        every_term = all_terms(source.schema, family.has_intercept, [""] * len(self.sites))
        terms = [every_term[index] for index in self.kept]
        site = self.sites.index(rows.shard) if self.sites else 0
        for start in range(0, len(rows), size):
            block = rows.indices[start : start + size]
            matrix = design_matrix(terms, source.values[block], site)
            is_sparse = family.adds_over_rows and 4 * np.count_nonzero(matrix) < matrix.size
            yield block, csr_array(matrix) if is_sparse else matrix, family.outcomes(source, block)


@dataclass(frozen=True)
class TermSums(RegressionStatistic):
    """The column sums of a regression's design matrix, and a count of sites with bad targets."""

    def length(self) -> int:
        """Return the length of the integer vector that encodes the design matrix's column sums."""
        return fixed_point.DIGITS * (len(self.kept) + 1)

    def compute_rows(self, rows: TableRows) -> Tensor:
        """Sum each column of the design matrix over one site's rows."""
        sums = np.zeros(len(self.kept))
        is_invalid = False
        for _, _, terms, outcomes in self.blocks(rows, len(self.kept)):
            sums += terms.sum(0)
            is_invalid |= bool(np.isnan(outcomes).any())
        return fixed_point.encode(sums, is_invalid)


@dataclass(frozen=True)
class StatisticAtCoefficients(RegressionStatistic):
    """A statistic, such as the gradient, that is computed at given regression coefficients."""

    coefficients: Floats

    @property
    def rows_for_matrix(self) -> int:
        """Return how many rows a site needs before it may send a matrix such as the Hessian.

        The minimum is `ROWS_PER_PARAMETER` rows for each of the regression's coefficients. If each
        site has its own intercept, the other sites' intercepts are not counted.
        """
        equations, terms = self.coefficients.shape
        return int(ROWS_PER_PARAMETER * equations * (terms - max(len(self.sites) - 1, 0)))

    @property
    def triangle_size(self) -> int:
        """Return the number of values in the upper triangle of a matrix of the parameters."""
        return self.coefficients.size * (self.coefficients.size + 1) // 2

    def symmetric(self, triangle: Floats) -> Floats:
        """Return the symmetric matrix that has this upper triangle."""
        size = self.coefficients.size
        matrix = np.empty((size, size))
        upper = np.triu_indices(size)
        matrix[upper] = matrix.T[upper] = triangle
        return matrix


@dataclass(frozen=True)
class Likelihood(StatisticAtCoefficients):
    """A regression's row count, loss and gradient at one site, and with `order` 2 its Hessian."""

    order: int = 1

    def length(self) -> int:
        """Return the length of the integer vector that encodes the loss and its derivatives."""
        hessian_size = self.triangle_size if self.order == 2 else 0
        return fixed_point.DIGITS * (2 + self.coefficients.size + hessian_size)

    def min_rows(self) -> int:
        """Return how many rows a site needs to send its derivatives without secure aggregation."""
        return self.rows_for_matrix if self.order == 2 else 0

    def compute_rows(self, rows: TableRows) -> Tensor:
        """Sum the loss and its derivatives over one site's rows."""
        size = self.coefficients.size
        with_hessian = self.order == 2
        loss, gradient = 0.0, np.zeros(size)
        hessian = np.zeros((size, size) if with_hessian else (0, 0))
        with np.errstate(all="ignore"):  # A step that overflows has a huge loss, and is shortened.
            for family, _, terms, outcomes in self.blocks(rows, size, dense=with_hessian):
                block = family.derivatives(terms, outcomes, self.coefficients, with_hessian)
                loss += block.loss
                gradient += block.gradient
                if block.hessian is not None:
                    hessian += block.hessian
        return fixed_point.encode(len(rows), loss, gradient, hessian[np.triu_indices(len(hessian))])

    def decode(self, total: NDArray[np.int64]) -> tuple[int, Derivatives]:
        """Decode the sum of the sites' vectors into a row count, and a loss with its derivatives.

        The derivatives are the regression's gradient and, if `order` is 2, its Hessian.
        """
        (rows, loss), gradient, triangle = np.split(
            fixed_point.decode(total), [2, 2 + self.coefficients.size]
        )
        hessian = self.symmetric(triangle) if self.order == 2 else None
        return int(rows), Derivatives(float(loss), gradient, hessian)


@dataclass(frozen=True)
class GroupGradients(StatisticAtCoefficients):
    """The sums for standard errors that stay valid when rows are related to each other.

    Related rows, such as one patient's visits, form a group. A site sends its number of groups, and
    the sum of g g^T over them, where g is the gradient of a group's loss. Multiplying that matrix
    by the inverse Hessian on both sides estimates the covariance of the coefficients. This is the
    cluster-robust, or "sandwich", estimator (Liang and Zeger, 1986).
    """

    def length(self) -> int:
        """Return the length of the integer vector that a site sends for robust standard errors.

        It encodes the number of groups of rows, such as patients, and the upper triangle of a
        symmetric matrix: the sum of the outer products of the groups' gradients.
        """
        return fixed_point.DIGITS * (1 + self.triangle_size)

    def min_rows(self) -> int:
        """Return how many rows a site needs to send this statistic without secure aggregation.

        The statistic holds a matrix as large as the Hessian, so the same minimum applies.
        """
        return self.rows_for_matrix

    def compute_rows(self, rows: TableRows) -> Tensor:
        """Encode a site's number of groups, and the sum of g g^T over those groups.

        A group is a set of related rows, such as one patient's visits, and g is the gradient of its
        loss. A row that belongs to no group is a group of its own.
        """
        groups = rows.source.groups
        keys = np.zeros(len(rows), np.uint64) if groups is None else groups[rows.indices]
        keys = np.where(keys, keys, np.arange(len(rows), dtype=np.uint64))
        distinct, group_of_row = np.unique(keys, return_inverse=True)
        size = self.coefficients.size
        sums = np.zeros((len(distinct), size))
        for family, block, terms, outcomes in self.blocks(rows, size):
            gradients = family.row_gradients(terms, outcomes, self.coefficients)
            np.add.at(sums, group_of_row[np.searchsorted(rows.indices, block)], gradients)
        return fixed_point.encode(len(distinct), (sums.T @ sums)[np.triu_indices(size)])

    def decode(self, total: NDArray[np.int64]) -> tuple[int, Floats]:
        """Decode the sum of the sites' vectors into a number of groups and a matrix.

        A group is a set of related rows, such as one patient's visits. The matrix is the sum of g
        g^T over all groups, where g is the gradient of a group's loss.
        """
        values = fixed_point.decode(total)
        return int(values[0]), self.symmetric(values[1:])
