% How the six labels of models/scene.onnx hang together.

:- features([Heat, Pitch, Length]), classes([animal, vehicle, dog, cat, car, bus]).
:- table(parent, 'parents.csv').
:- at_least(1, [dog, cat, car, bus]), at_most(1, [dog, cat, car, bus]).

always(P) :- parent(C, P), predicted(C).
never(vehicle) :- predicted(animal).
