FROM tmax-gym-starter
WORKDIR /app
COPY make_site.py /app/make_site.py
RUN python3 make_site.py && rm make_site.py
