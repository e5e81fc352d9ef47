"""Train a logistic regression with local differential privacy: each device reports one gradient, at ε = 2.

The 20,000 devices hold images from scikit-learn's digits, drawn with replacement. The model separates the digits
0 to 4 from the digits 5 to 9.
"""

import numpy as np
from scipy.special import expit
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from veilsum.survey import Survey

STEP_COUNT = 40
DEVICES_PER_STEP = 500

pixels, digits = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split((pixels - 5) / 16, digits >= 5, random_state=0)

survey = Survey(size=64, norm=1, epsilon=2)
weights = np.zeros(64)
for batch in np.random.randint(len(x_train), size=(STEP_COUNT, DEVICES_PER_STEP)):
    residuals = expit(x_train[batch] @ weights) - y_train[batch]
    gradients = residuals[:, None] * x_train[batch]
    weights -= survey.estimate(survey.randomize(gradients)).mean

print(f"Accuracy from devices     {np.mean((x_test @ weights > 0) == y_test):.3f}")
print(f"Accuracy without privacy  {LogisticRegression().fit(x_train, y_train).score(x_test, y_test):.3f}")
