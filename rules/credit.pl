% A lending policy for models/credit.onnx, whose inputs have their own names.

:- side_input(Account, int64), table(blocked, 'blocked.csv'), expose(refer).

never(approve) :- Age < 18.
never(approve) :- blocked(Account).
never(approve) :- missing(Income), Debt > 20000.
class(deny) :- Debt / Income > 0.4.

refer :- missing(Income) ; confidence < 0.6.
