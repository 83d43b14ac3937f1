% Rules of thumb for the Wisconsin breast cancer data, where each measure runs from 1 to 10.

:- features([Thickness, CellSize, CellShape, Adhesion, Epithelial, BareNuclei, Chromatin, Nucleoli, Mitoses]).
:- classes([benign, malignant]).

class(benign) :- CellSize =< 2, BareNuclei =< 3, Thickness =< 6.
class(malignant) :- CellSize >= 5.
class(malignant) :- CellShape >= 3, BareNuclei >= 6.
class(malignant) :- Thickness >= 7, Chromatin >= 4.
