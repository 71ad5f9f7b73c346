import base64
import pickle
import workbench
import zlib


CANDIDATE = pickle.loads(zlib.decompress(base64.b64decode("""
eAGNVM9L3EAUnrUbV1f7A8vqqWURCkbYsLUgItbSPdjbCnrqoYTZZNykm2RiZoJaFLYHBWEObR3xVJBC7cFLj20R2kOP7cEi
FPbaP8FLkR76JnFX21LaB0le3rz55n3zvplmdnsvixIT15Zo1KiRwHIMCwe2a2NOmMECHDKHcil65tvultQfyzU5IrIB9gmM
THnYr9l4WopLrh96xCcBx9ylgdwU3ZYTBw0mdZELXavhEVtW7AsINbXt+/BRJoYsj8Z2Omyc8wHP9HGDmAtxYCV4W7BqzscR
c7AnheZRbDO5JSvPMwh9g6dj3eBdhef4AF7bmR20inbB+9P2ILTfCfOujot2z/ln0c3M/yE90hDag4r2O1WpyO4p5TM85a2i
h6dd+H3OPNIzVV1raQtAlbc0TiPLaeWYW/epa7e6OG1pNl8Jid7Vyiy3NObRkDBVeLF5cn3KDVe4Q4OSG4QxL42VMCmP3ZwY
n7hVHh+bPun07WSwDs02pjxqYY9Ng5P2U+Gw2/D63kRP8E79Wf2pK92XN16VXpRea28y73Pvcm97D3oPy3cPhytHw5XDwcrX
wsyXwsyHxY9Lh4XZo8JsEx0DAJLrci7RTJ9phthq4DoxTVkVPaapRAS+cn3sBuDG1aqDxJW098QP+YppEc+DRutzAMQBCsYH
OrIwGeEMFEcgwxlYU+s4fedl2W+aizH22iv9ha4Ul00TBwFNxcugkjUlQbOxZJMFHHtchaoC0H75z0Ph1I49xcLpFzkYplaS
CWRBziyOkiEk8imlUzL37vz4pOyz2pt1KYZUcvscmCyupahMPpACkOoerUF70qpSJaht6IVEOHU04or9qMJi8YbcmCsbcEIW
XI8wReMfYpACA6ei0sFIIiJ9Ml8EiwiPo6CYCqK4PFkcWTYSLY7oxdFiIkfjVI3pPIh2MnTd4BQmpArNSyb6GMGgYJAAd+BK
6E4ZSnERNqp96QBBkU0SqiIf4gjkwUkEN0hcM34CTgCE8Q==
""")))


def test_lambda():
    workbench.check(
        'quick_gelu',
        CANDIDATE,
        target='cpu',
        cases=['float32 rows=1 width=1'],
    ).assert_passed()
