% A decision tree for Fisher's irises, from the KILL slides (Magnini, Ciatto and Omicini, 2022).

:- features([SepalLength, SepalWidth, PetalLength, PetalWidth]).
:- classes([setosa, versicolor, virginica]).

class(setosa) :- PetalWidth =< 0.6.
class(versicolor) :- PetalWidth > 0.6, PetalWidth =< 1.7, PetalLength =< 4.9.
class(virginica) :- PetalWidth > 0.6, PetalWidth =< 1.5, PetalLength > 4.9.
class(versicolor) :- PetalWidth > 1.5, PetalWidth =< 1.7, PetalLength > 4.9.
class(virginica) :- PetalWidth > 1.7.
