"""Tables of times to an event: synthetic ones, and six regions' real breast cancer data."""

import numpy as np
import pandas as pd

from .tables import save

BRCA_COLUMNS = ["age_at_index", "ajcc_pathologic_n_N1a", "ajcc_pathologic_t_T3", "race_white"]


def cohort(rows, seed):
    """Return patients whose hazard rises with age and stage. Times are whole weeks, so many tie."""
    rng = np.random.RandomState(seed)
    age, stage = rng.randint(30, 80, rows), rng.randint(0, 3, rows)
    event = rng.exponential(40 * (1 + seed) * np.exp((55 - age) / 25 - stage / 2))
    censoring = rng.uniform(0, 120, rows)
    return {
        "age": age.tolist(),
        "weight": rng.normal(75, 10, rows).round(1).tolist(),
        "stage": np.array(["I", "II", "III"])[stage].tolist(),
        "weeks": np.ceil(np.minimum(event, censoring)).astype(int).tolist(),
        "died": (event <= censoring).astype(int).tolist(),
    }


def save_sites(folder, tables):
    """Write each table as a.csv, b.csv and so on. Return all rows, with a column `site`."""
    frames = {}
    for name, table in zip("abcdef", tables, strict=False):
        frames[name] = pd.read_csv(save(folder / f"{name}.csv", table)).assign(site=name)
    return pd.concat(frames.values(), ignore_index=True)


def brca_regions(real_data, folder, columns=BRCA_COLUMNS):
    """Write a table for each region, with `died` and `days`. Return all rows, with their `site`."""
    rows = pd.read_csv(real_data / "brca/brca.csv").rename(columns={"E": "died", "T": "days"})
    rows = rows.merge(pd.read_csv(real_data / "brca/train_test_split.csv"))
    regions = rows.groupby(rows.fold2.str[-1])
    return save_sites(folder, (r[[*columns, "died", "days"]].to_dict("list") for _, r in regions))
