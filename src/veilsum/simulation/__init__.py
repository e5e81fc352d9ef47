"""Predict the accuracy of releases by running them on synthetic rows. No data is read and no budget is spent."""
