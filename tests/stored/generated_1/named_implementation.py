import workbench


def test_numba():
    workbench.check(
        'rms_norm',
        'numba',
        target='cpu',
        cases=['float32 rows=1 width=1 eps=1e-05'],
    ).assert_passed()
