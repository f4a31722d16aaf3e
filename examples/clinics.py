"""Write scikit-learn's breast cancer table as three clinics' files, and five new patients'.

The data is the Wisconsin Diagnostic Breast Cancer set of Wolberg, Street and Mangasarian (1995).
"""

import csv
from pathlib import Path

from sklearn.datasets import load_breast_cancer

data = load_breast_cancer()
header = ["patient id", *data.feature_names, "diagnosis"]
rows = [
    [n + 1, *x, data.target_names[y]]
    for n, (x, y) in enumerate(zip(data.data, data.target, strict=True))
]
files = {
    "clinics/north.csv": [header, *rows[:300]],
    "clinics/south.csv": [header, *rows[300:500]],
    "clinics/west.csv": [header, *rows[500:-5]],
    "new-patients.csv": [row[:-1] for row in (header, *rows[-5:])],
}
Path("clinics").mkdir(exist_ok=True)
for name, lines in files.items():
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(lines)
    print(f"{name}: {len(lines) - 1} rows")
