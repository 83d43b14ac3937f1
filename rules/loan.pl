% A lending policy for models/loan.onnx, which saw no minor and no sanctioned applicant.

:- features([Age, Income, Debt, Sanctioned]).
:- classes([deny, approve]).

stretched :- Debt / Income > 0.4.

class(approve) :- Income >= 50000, \+ stretched.   % learned: training decides how far to trust it
2.5 :: class(deny) :- stretched.                   % weighted: adds 2.5 to that logit
never(approve) :- Age < 18.                        % guaranteed
always(deny) :- Sanctioned.                        % guaranteed
