% The two heads of models/kinds.onnx must agree.

:- features([Heat, Pitch, Length]).
:- classes(coarse, [animal, vehicle]), classes(fine, [dog, cat, car, bus]).

always(animal) :- predicted(dog) ; predicted(cat).
always(vehicle) :- predicted(car) ; predicted(bus).
