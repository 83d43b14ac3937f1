% Splice junctions in primate DNA: Table 2 of the KINS paper (Magnini, Ciatto and Omicini, 2022),
% after Towell and Shavlik. X_3 is the third base before the junction, and X3 the third after.

:- features([X]).
:- run(X, [-30..-1, 1..30]).
:- one_hot(X, [a, c, g, t]).
:- classes([ei, ie, n]).

% Letters that stand for any of several bases, in the rules and in the data.
:- alias(m, [a, c]), alias(r, [a, g]), alias(s, [c, g]), alias(y, [c, t]).
:- alias(d, [a, g, t]), alias(n, [a, c, g, t]).

stop_codon(t, a, a).
stop_codon(t, a, g).
stop_codon(t, g, a).

ei_stop :- stop_codon(X_3, X_2, X_1) ; stop_codon(X_4, X_3, X_2) ; stop_codon(X_5, X_4, X_3).
ie_stop :- stop_codon(X2, X3, X4) ; stop_codon(X3, X4, X5) ; stop_codon(X4, X5, X6).

pyrimidine_rich :- 6 =< (X_15 = y) + (X_14 = y) + (X_13 = y) + (X_12 = y) + (X_11 = y)
                      + (X_10 = y) + (X_9 = y) + (X_8 = y) + (X_7 = y) + (X_6 = y).

class(ei) :- X_3 = m, X_2 = a, X_1 = g, X1 = g, X2 = t, X3 = r, X4 = a, X5 = g, X6 = t, \+ ei_stop.
class(ie) :- pyrimidine_rich, X_3 = y, X_2 = a, X_1 = g, X1 = g, \+ ie_stop.
class(n) :- \+ class(ei), \+ class(ie).
