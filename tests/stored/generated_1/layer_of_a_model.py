import base64
import pickle
import workbench
import zlib


CANDIDATE = pickle.loads(zlib.decompress(base64.b64decode("""
eAFdjzFLBDEQhU+5W0VRsBXs75r9E9eLYGkRstnRxN1MQibBSjhLYTrn/q/DiYc41SuG931vt9zfnCwOx3dvqUwDoPO9sziG
0VagntBm8qkKnz/+xi/ZfMi7rHmJNoLwClscrPB1iHmGCFhtDQnlkzvnG04kGz7LwU0zjLJ92q32Dz/MBd/+gXpwU8CXntrw
Ck6J3dYnApQj7zRl9SiRDKYS5R+/Db26PIcZSO34ksAW50221atAF9PYZrW9Mua4zxgtOTzc80W2RedUKOqrXd+Lb2wv
""")))


REFERENCE = pickle.loads(zlib.decompress(base64.b64decode("""
eAFlj79qAzEMhztc0tLQPkAhe7MYsmfr3qUPYBSfUpvzPywfpUMhHQvaojxtljgp16UCgfgh9H3ad8fTzW/x8iOVYYvRWGUg
9q6HiqQoQiabqvDd2zQeZPUtX/LMXYSAwo/vGALoEkjHVEILXMgeA8YK1aUoPzw3dowDyYpvszODx15eNvvZcT3Rnzx8YkmZ
1KWnU4oymv+Agyjh2c55pObBC0IoxuoM1TbCPKR+9M3rQeu/T7QW7q4Lr3yfoTTxiqUJjVt1BqU1ZFU=
""")))


EXAMPLE = pickle.loads(zlib.decompress(base64.b64decode("""
eAHVU79v00AUdhKntZKmCr+GCoEqdUlASkubtkSV4ipCYbBaoB0wgurk2NfaxLF99rlQpKAytFAwLL2KpQNDB5YiGFiQqIGh
SCAxIjEwABNCnRE/Bp6bFgkJ/gBu8NnP373vve/dN8+vvE9w2ys4dMl26zVsqXpBVSzN0BSKvYJnKY6n25QFwuTu6zLLX2NN
lgt4S2lgFqSpjrvxZaXhmPDVaUR7A1tUoYZtsaWgTdV9q+6xfNDuGGrdxBqrHAba+eTKvl32Dmq7wIx8apgeC/YiF9d8w9QQ
xZZnu2i2ny0DY6YF82BTZoAsi0xb0dC0azdQbQ4KBlRlJAa54zdT5s/V6rfui/dPdxXm42OfE/BsEi4nZ6Fhx7WprdommsWu
B2WSGADkDPwxDUpNjDBIoFgkfkNOQZDOORh5xhXskUST8Dk5CUHQxaUkKcXlqAvDoqRN4mU+ymFbM6Rd4n0fOHNyewRulUw4
dbuFVBUKp5OtYIrE5E7AlIrH+0tDg8XBUt/wwBBp5VUdnySk7Dgl/BnINkW4v2FjSiFqK1ovetbD6v53IZ/dI071SOKtsS7x
fOZl+GrzwcZ475ZY7xgVj346EH65c2xj7cNI+dnbRyKXeS2ujrriwI+zIVtgE0zipLgkLDJJkGKLMMM0aGViNZoojCd9ytWw
i7UThkpB8fwEo3BGj+f0ZOXg/65+/3BxqNj3h/rCv9TfwYL6Qkt8rvd7NvwohOU357SQHHkeltaeltetJ2LtriNevVAVd9UV
FpgUW2BLemZHvZPlh5tf7z3eun0dvLXICixIThsm3Ogm6O1hBeyBHIXqYKO2hq35kdcyCP32KkIs4LcB40HKUVywJoW7zfJ+
rfAL0UNKHg==
""")))


def test_numba():
    workbench.check(
        REFERENCE,
        CANDIDATE,
        example=EXAMPLE,
        target='cpu',
        cases=['float32 x.0=1 x.1=1'],
    ).assert_passed()
