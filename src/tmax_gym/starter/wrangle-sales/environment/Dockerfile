FROM tmax-gym-starter
WORKDIR /app
COPY make_exports.py /app/make_exports.py
RUN python3 make_exports.py && rm make_exports.py
