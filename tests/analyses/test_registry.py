"""Each row of the registry has the explicit tags that ledgers store."""

from veilsum.analyses import registry


def test_request_and_answer_tags_are_pinned():
    tags = [(analysis.tag, analysis.stored_type.__struct_config__.tag) for analysis in registry.ANALYSES]
    assert tags == [
        ("sql", "rows"),
        ("synthesis", "synthesis"),
        ("find", "found"),
        ("table1", "table1"),
        ("chi_square", "chi_square"),
        ("t_test", "two_samples"),
        ("proportion_test", "two_samples"),
        ("mann_whitney", "mann_whitney"),
        ("treatment_effect", "treatment_effect"),
        ("survival", "survival"),
        ("logistic", "logistic"),
        ("linear", "linear"),
        ("poisson", "poisson"),
        ("ordinal", "ordinal"),
        ("cox", "cox"),
        ("evaluation", "evaluation"),
        ("torch", "network"),
        ("fedavg", "network"),
    ]
