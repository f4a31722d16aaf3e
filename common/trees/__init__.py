"""Gradient-boosted trees on a table, grown from histograms that the sites sum.

    bins.py        agrees on each column's bins, from counts of rows
    forest.py      stores trees in arrays, and finds each row's leaves
    model.py       the trees as a PyTorch module, which is what a run stores and scores
    site_rows.py   a site's half: the gradients of its rows, their histograms, and their loss
    splits.py      finds a node's best split in its histogram

The server's half is `common/fits/boosting.py`. Read that first.

The method is that of Chen and Guestrin (2016), "XGBoost: A Scalable Tree Boosting System", with the
histograms and categorical splits of Ke et al. (2017), "LightGBM". The sums are of integers, so the
trees are the same however the training rows are divided among sites.
"""
