% The ten poker hands. Suits are 1 to 4, and ranks 1 (ace) to 13 (king).

:- features([S1, R1, S2, R2, S3, R3, S4, R4, S5, R5]).
:- classes([nothing, pair, two_pairs, three, straight, flush, full_house, four,
            straight_flush, royal_flush]).

% How many of the ten pairs of cards share a rank tells the shape of a hand.
matches(N) :- N is (R1 = R2) + (R1 = R3) + (R1 = R4) + (R1 = R5) + (R2 = R3)
                 + (R2 = R4) + (R2 = R5) + (R3 = R4) + (R3 = R5) + (R4 = R5).

one_suit :- S1 = S2, S1 = S3, S1 = S4, S1 = S5.
ace_high :- matches(0), min(R1, R2, R3, R4, R5) = 1, R1 + R2 + R3 + R4 + R5 = 47.
in_a_row :- matches(0), max(R1, R2, R3, R4, R5) - min(R1, R2, R3, R4, R5) = 4.

% The last clause has no condition, so the first that holds decides.
class(royal_flush) :- one_suit, ace_high.
class(straight_flush) :- one_suit, in_a_row.
class(four) :- matches(6).
class(full_house) :- matches(4).
class(flush) :- one_suit.
class(straight) :- in_a_row ; ace_high.
class(three) :- matches(3).
class(two_pairs) :- matches(2).
class(pair) :- matches(1).
class(nothing).
