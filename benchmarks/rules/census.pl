% Rules of thumb for census income. tasks.py adds the features and their categories.

:- classes([low, high]).

married :- MaritalStatus = 'Married-civ-spouse'.

class(high) :- CapitalGain > 7000.
class(high) :- married, EducationNumeric >= 13, Age >= 28, HoursPerWeek >= 35.
class(high) :- married, CapitalLoss > 1800, CapitalLoss < 2000.
class(low) :- Age < 25.
class(low) :- \+ married, CapitalGain < 5000.
class(low) :- EducationNumeric =< 8, CapitalGain < 5000.
