% The three forecasts of models/demand.onnx must add up.

:- features([Cold, Holiday]), outputs([North, South, Total]).

always(North + South = Total).
always(output >= 0).
always(North =< South) :- Holiday.
