import base64
import pickle
import workbench
import zlib


CANDIDATE = pickle.loads(zlib.decompress(base64.b64decode("""
eAFNjr0KAjEQhC3OHxTtLewstLmXsLfxAcKaW0m4/JHkEAtBS2E718fzXQyK4lQDM8w3l+rx7H1Ei6OP7R6dVLUE1+gGMqY6
OQhJ+cw02n3tnddXPvOKKgcWSxJtEs5HyzTTNhi06DJk7R3faCBV59rEaxoGLVuDDW+Wl/5j/uWODJww+pD+h+5cM/UP2mAq
JJokhCiVCJBVWRpY33SmkKdC/L4KwVS9C1saB4jlWsZYwN2+fgFlnlgp
""")))


def test_rms_norm():
    workbench.check(
        'gemma_rms_norm',
        CANDIDATE,
        target='cpu',
        cases=['float32 rows=1 width=1 eps=1e-05'],
    ).assert_passed()
